"""What the commands do to a folder. llama_cpp_plugin/test_ollama.py has a real host in it."""

import os
import struct
import tempfile
from pathlib import Path

import pytest

from systems import linux_only
from tightkv import llama_cpp
from tightkv._cli import main
from tightkv._installing import ollama
from tightkv._users import User, acting_as

PLUGIN = llama_cpp.library_path().read_bytes()
LOADABLE = PLUGIN[:64] + b"\0ggml_backend_init\0"
RISC_V = b"\x7fELF".ljust(18, b"\0") + b"\xf3\0"
WINDOWS = b"MZ".ljust(60, b"\0") + struct.pack("<I", 64) + b"PE\0\0\x64\x86"
HOST = {"libggml-cpu-x64.so": LOADABLE, "libggml-base.so.0": b"", "libllama.so.0": b""}

pytestmark = linux_only
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


def filled(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)
    return folder


def contents_of(folder):
    found = folder.rglob("*")
    return {str(one.relative_to(folder)): one.is_file() and one.read_bytes() for one in found}


def settings_in(folder):
    lines = (folder / "tightkv.conf").read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


@pytest.fixture
def command(capsys):
    def run(*arguments):
        status = main(list(map(str, arguments)))
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def public():
    """Other users cannot enter pytest's folders."""
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture
def service(public, monkeypatch):
    """Ollama as its installer leaves it."""
    filled(public, {"bin/ollama": b""})
    (public / "bin/ollama").chmod(0o755)
    monkeypatch.setenv("PATH", str(public / "bin"))
    os.chown(filled(public / "home", {}), 54321, 54321)
    user = User(54321, 54321, "ollama", str(public / "home"))
    monkeypatch.setattr(ollama, "user_named", {"ollama": user}.get)
    return filled(public / "lib/ollama", HOST)


def test_it_adds_two_files_and_uninstall_leaves_the_folder_as_it_was(tmp_path, command):
    host = filled(tmp_path / "my hôst", HOST)
    assert command("install", host)[0] == 0
    added = contents_of(host)
    assert added.keys() - HOST.keys() == {"libggml-cpu-tightkv.so", "tightkv.conf"}
    assert added["libggml-cpu-tightkv.so"] == PLUGIN
    assert settings_in(host) == []
    assert command("install", host)[0] == 0
    assert contents_of(host) == added
    assert command("uninstall", host)[0] == 0
    assert contents_of(host) == HOST
    assert command("uninstall", host) == (0, f"tightkv is not installed in {host}\n")


def test_a_later_install_changes_only_the_settings_that_it_names(tmp_path, command, monkeypatch):
    own = b"\xef\xbb\xbf--store-size = 1GB\r\nTIGHTKV_FORMAT=int2 # mine\r\nrecent = 64\r\n"
    host = filled(tmp_path, HOST | {"tightkv.conf": own})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TIGHTKV_WORKING_SET", "0.5")
    assert command("install", ".", "--format", "int4", "--store", "a b", "--store-size=2GB")[0] == 0
    assert settings_in(host) == [
        "store_size = 2GB",
        "format = int4",
        "recent = 64",
        f'store = "{tmp_path}/a b"',
    ]


@pytest.mark.parametrize(
    ("files", "options", "words"),
    [
        ({"notes.txt": b""}, [], "has no llama.cpp; name the folder"),
        ({f"build/bin/{name}": data for name, data in HOST.items()}, [], "/build/bin'"),
        ({"llama-server": b""}, [], "static build"),
        ({"libggml-cpu-x64.so": LOADABLE, "libggml-base.so": b""}, [], "0.30 or later"),
        (HOST | {"libggml-cpu-x64.so": PLUGIN[:64]}, [], "start it with `tightkv run`"),
        (HOST | {"libggml-cpu-x64.so": RISC_V}, [], "for Linux on processor 243"),
        ({"ggml-cpu-x64.dll": WINDOWS}, [], "is for Windows on x86-64"),
        (HOST, ["--working-set", "2"], 'working_set is "2"'),
        (HOST, ["--store", "a\nformat = int2"], "cannot stand on one line"),
        (HOST | {"tightkv.conf": "a".encode("utf-16")}, ["--recent", "9"], "is UTF-16"),
        (HOST | {"libggml-cpu-tightkv.so/a": b""}, [], "is a folder; move it away"),
    ],
    ids=range(11),
)
def test_a_refusal_gives_the_remedy_and_changes_nothing(tmp_path, command, files, options, words):
    before = contents_of(filled(tmp_path, files))
    status, said = command("install", tmp_path, *options)
    assert status == 1
    assert words in said
    assert said.count("\n") == 1
    assert contents_of(tmp_path) == before


def test_a_folder_that_we_may_not_write_to_is_refused(public, command, monkeypatch):
    host = filled(public / "host", HOST)
    monkeypatch.setattr("tightkv._plugin.library", lambda: host / "libggml-cpu-x64.so")
    filled(host, {"tightkv.conf": b""}).chmod(0o555)
    with acting_as(User(54321, 54321) if os.geteuid() == 0 else None):
        for name in "install", "uninstall":
            status, said = command(name, host)
            assert status == 1
            assert "Permission denied); run this with sudo" in said
    assert contents_of(host) == HOST | {"tightkv.conf": b""}
    host.chmod(0o755)


def test_ollamas_libraries_are_found_where_it_looks_itself(tmp_path, monkeypatch):
    filled(tmp_path, {"app/bin/ollama": b"", "app/lib/ollama/a": b"", "app/bin/lib/ollama/a": b""})
    (tmp_path / "app/bin/ollama").chmod(0o755)
    (tmp_path / "ollama").symlink_to("app/bin/ollama")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert ollama.libraries() == tmp_path / "app/lib/ollama"
    (tmp_path / "app/lib").rename(tmp_path / "elsewhere")
    assert ollama.libraries() == tmp_path / "app/bin/lib/ollama"
    monkeypatch.setenv("PATH", str(tmp_path / "app"))
    with pytest.raises(ValueError, match="ollama is not on PATH"):
        ollama.libraries()


@needs_root
@pytest.mark.parametrize("name", ["prompts", "~/prompts"])
def test_ollamas_store_belongs_to_its_user(service, public, command, monkeypatch, name):
    monkeypatch.chdir(public)
    store = public / name.replace("~", "home")
    for _ in range(2):
        assert command("install", "--store", name)[0] == 0
    assert settings_in(service) == [f"store = {store}"]
    assert command("store", "clear", store)[0] == 0
    assert {one.stat().st_uid for one in [store, *store.iterdir()]} == {54321}
    assert command("uninstall")[0] == 0
    assert contents_of(service) == HOST


@needs_root
def test_a_store_that_ollamas_user_cannot_reach_is_refused(service, public, command):
    (public / "private").mkdir(0o700)
    before = contents_of(public)
    status, said = command("install", "--store", public / "private/prompts")
    assert status == 1
    assert f"try --store {public}/home/tightkv-prompts" in said
    assert contents_of(public) == before
