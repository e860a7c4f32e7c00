"""The release archive's install.cmd, under wine's cmd. See `.ci/windows`."""

import os
import shutil
import subprocess
from pathlib import Path, PureWindowsPath

import pytest

pytestmark = pytest.mark.skipif(
    not os.environ.get("TIGHTKV_WINDOWS_SERVER"), reason="TIGHTKV_WINDOWS_SERVER is not set"
)

SCRIPT = Path(__file__).parents[3] / "integrations/llama_cpp/install.cmd"
HOST = {"ggml-cpu-x64.dll": "", "llama.dll": ""}
OURS = {"ggml-cpu-tightkv.dll": "plugin", "tightkv.conf": "template"}


def filled(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def contents_of(folder):
    return {file.name: file.read_text() for file in folder.iterdir()}


@pytest.fixture
def home(tmp_path):
    return tmp_path / "Zoë & 山 (1)!"


@pytest.fixture
def install(home):
    shutil.copy(SCRIPT, filled(home / "archive", OURS))

    def run(*folder, path=home):
        # Wine sets these two itself, and so a script must change them.
        lines = 'set "LOCALAPPDATA=%HOME_FOLDER%"', 'set "PATH=%PROGRAMS%"', "install.cmd %*"
        (home / "archive/outer.cmd").write_text("\r\n".join(lines))
        variables = {"HOME_FOLDER": home, "PROGRAMS": path}
        return subprocess.run(
            ["wine", "cmd", "/c", "outer.cmd", *folder],
            env=os.environ | {n: str(PureWindowsPath("Z:", v)) for n, v in variables.items()},
            cwd=home / "archive",
            input=b"\n",
            capture_output=True,
            check=False,
        )

    return run


def test_it_finds_ollama_where_that_is_installed_and_keeps_the_settings(install, home):
    libraries = filled(home / "Programs/Ollama/lib/ollama", HOST)
    assert install().returncode == 0
    assert contents_of(libraries) == HOST | OURS
    filled(libraries, {"ggml-cpu-tightkv.dll": "older", "tightkv.conf": "mine"})
    assert install().returncode == 0
    assert contents_of(libraries) == HOST | OURS | {"tightkv.conf": "mine"}


def test_it_finds_ollama_on_the_path(install, home):
    libraries = filled(home / "elsewhere/lib/ollama", HOST)
    assert install(path=filled(home / "elsewhere", {"ollama.exe": ""})).returncode == 0
    assert contents_of(libraries) == HOST | OURS


def test_it_takes_a_folder_only_if_that_has_llama_cpp(install, home):
    folder = filled(home / "my llama", {"ggml-cpu-x64.dll": ""})
    refusal = install(r"..\my llama")
    assert refusal.returncode == 1
    assert b"lacks llama.dll" in refusal.stdout
    assert contents_of(folder) == {"ggml-cpu-x64.dll": ""}
    filled(folder, HOST)
    assert install(r"..\my llama").returncode == 0
    assert contents_of(folder) == HOST | OURS
