"""Adds and removes the two files. Either all of that happens, or none."""

import contextlib
import errno
import os
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tightkv import _plugin
from tightkv._installing import host_folder, ollama, settings_file
from tightkv._users import User, acting_as

# ggml looks for a file whose name starts as those of the CPU back end's variants do.
_PLUGIN = "libggml-cpu-tightkv.so"


def install(folder: Path, given: dict[str, str]) -> list[Path]:
    """`given` are options by their names. Those that are left out stay as they are."""
    plugin = _plugin.library()
    host_folder.check(folder, plugin)
    settings = {name: _plugin.check(name, given[name], name) for name in given.keys() - {"store"}}
    with contextlib.ExitStack() as undo, _explaining_refusals(folder):
        if "store" in given:
            settings["store"] = _usable_store(given["store"], ollama.service_user(folder), undo)
        conf = folder / settings_file.NAME
        contents = {
            conf: settings_file.with_settings(conf, dict(sorted(settings.items()))),
            folder / _PLUGIN: plugin.read_bytes(),
        }
        ready = {file: _written_beside(file, data, undo) for file, data in contents.items()}
        for file, unfinished in ready.items():
            unfinished.replace(file)  # A running host keeps the plugin that it has loaded.
        undo.pop_all()
    return list(contents)


def uninstall(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise ValueError(f"{str(folder)!r} is not a folder; name the one that was installed into")
    files = [folder / name for name in (_PLUGIN, settings_file.NAME)]
    found = [file for file in files if os.path.lexists(file)]
    with _explaining_refusals(folder):
        for file in found:
            file.unlink()
    return found


@contextlib.contextmanager
def _explaining_refusals(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        raise OSError(
            f"{str(folder)!r} cannot be changed ({error.strerror}); run this "
            "with sudo, or copy the host to a folder of your own"
        ) from None


def _written_beside(file: Path, data: bytes, undo: contextlib.ExitStack) -> Path:
    if file.is_dir():
        raise ValueError(f"{str(file)!r} is a folder; move it away")
    descriptor, name = tempfile.mkstemp(prefix=".tightkv-", dir=file.parent)
    undo.callback(Path(name).unlink, missing_ok=True)
    with open(descriptor, "wb") as unfinished:
        unfinished.write(data)
    os.chmod(name, 0o644)  # The host may run as another user.
    return Path(name)


def _usable_store(text: str, user: User | None, undo: contextlib.ExitStack) -> str:
    """The folder's whole path. A service could not make most folders, so its store is made now."""
    if user is None:
        return _plugin.check("store", text, "store")
    if text.split("/")[0] == "~":
        text = user.home + text[1:]
    with acting_as(user):
        store = Path(_plugin.check("store", text, "store"))
    if not store.exists() and store.parent.is_dir():
        store.mkdir(0o700)
        undo.callback(store.rmdir)
        os.chown(store, user.uid, user.gid)
    nearest = next(folder for folder in (store, *store.parents) if folder.exists())
    with acting_as(user):
        if not os.access(nearest, os.R_OK | os.W_OK | os.X_OK, effective_ids=True):
            raise ValueError(
                f"the service runs as the user {user.name}, who cannot write to {str(store)!r}; "
                f"try --store {shlex.quote(os.path.join(user.home, 'tightkv-prompts'))}"
            )
    return str(store)
