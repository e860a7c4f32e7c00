"""Run a program on llama.cpp, such as llama-server, with tightkv as its KV cache."""

import argparse
import os
import shutil
import signal
import sys
from pathlib import Path

from tightkv import _plugin
from tightkv._cli._arguments import add_host_options, host_options
from tightkv._cli._launchers import innermost, runs_elsewhere
from tightkv._cli._terminal import note
from tightkv._core import HOST_VARIABLES

# The statuses that a shell gives.
_NOT_EXECUTABLE = 126
_NOT_FOUND = 127


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] -- COMMAND..."
    parser.epilog = f"A setting that is not given comes from {', '.join(HOST_VARIABLES.values())}."
    add_host_options(parser)
    parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="COMMAND", help="a program and its arguments"
    )


def run(arguments: argparse.Namespace) -> None:
    words = arguments.words[1:] if arguments.words[:1] == ["--"] else arguments.words
    if not words or not words[0]:
        raise ValueError("no command was given; try: tightkv run -- llama-server -m model.gguf")
    settings = _plugin.variables_for(host_options(arguments), os.environ)
    sys.exit(_become(words, {**os.environ, **settings, **_way_in(innermost(words))}))


def _way_in(words: list[str]) -> dict[str, str]:
    """The variables that the command needs. It runs even if they are known to be of no use."""
    from tightkv._cli._executable import has_static_plugin, obstacle

    plugin = _plugin.library()
    variables = _loading(plugin)
    program = shutil.which(words[0])
    if program and (why := runs_elsewhere(words) or obstacle(Path(program), plugin)):
        if has_static_plugin(Path(program)):
            return {}
        _note(f"{words[0]!r} cannot load the plugin, because {why}")
    return variables


def _loading(plugin: Path) -> dict[str, str]:
    """The variables that load the plugin, added to the user's own."""
    variables = {"GGML_BACKEND_PATH": os.environ.get("GGML_BACKEND_PATH") or str(plugin)}
    # The loader splits LD_PRELOAD at spaces and colons, LD_LIBRARY_PATH at colons and semicolons,
    # and DYLD_INSERT_LIBRARIES at colons. None has an escape.
    preload = str(plugin)
    if ":" in preload or (" " in preload and ";" in preload):
        raise ValueError(
            f"the dynamic loader would split the plugin's path, {preload!r}; "
            "install tightkv in a folder whose path has no colon or semicolon"
        )
    if sys.platform == "darwin":
        inserted = _joined(os.getenv("DYLD_INSERT_LIBRARIES"), preload)
        return variables | {"DYLD_INSERT_LIBRARIES": inserted}
    if " " in preload:
        preload = plugin.name
        variables["LD_LIBRARY_PATH"] = _joined(str(plugin.parent), os.getenv("LD_LIBRARY_PATH"))
    # The user's come first, as a sanitizer's runtime must.
    return variables | {"LD_PRELOAD": _joined(os.getenv("LD_PRELOAD"), preload)}


def _joined(*entries: str | None) -> str:
    return ":".join(entry for entry in entries if entry)


def _become(words: list[str], environment: dict[str, str]) -> int:
    """Returns an exit status only if the command could not start."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(words[0], words, environment)
    except (FileNotFoundError, NotADirectoryError):
        if shutil.which(words[0]):
            _note(f"the interpreter that {words[0]!r} names was not found; install it")
        else:
            _note(f"{words[0]!r} was not found; give its path, or add its folder to PATH")
        return _NOT_FOUND
    except OSError as error:
        _note(f"cannot run {words[0]!r}: {error.strerror}; name a program that can be executed")
        return _NOT_EXECUTABLE


def _note(message: str) -> None:
    note(f"tightkv run: {message}")
