import importlib.util
import json
import os
import shutil
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pytest

import tightkv.llama_cpp
import tiny_gguf
from examples_in_docs import blocks
from systems import linux_only
from tightkv import _plugin
from tightkv._cli import main
from tightkv._core import HOST_VARIABLES

pytestmark = linux_only
needs_llama = pytest.mark.skipif(
    not importlib.util.find_spec("llama_cpp"), reason="needs llama-cpp-python"
)

GGML = "%s: not enough space in the context's memory pool (needed %zu, available %zu)"
SHOW = ["cat", "/proc/self/environ"]
GENERATE = """
import llama_cpp, sys
llama_cpp.Llama(sys.argv[1], verbose=False, n_threads=1)("Once", max_tokens=2)
"""


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in [*HOST_VARIABLES.values(), "LD_PRELOAD", "GGML_BACKEND_PATH"]:
        monkeypatch.delenv(name, raising=False)


def python(*words, **variables):
    environment = os.environ | variables
    return subprocess.run([sys.executable, *words], env=environment, capture_output=True, text=True)


def run(*words, **variables):
    return python("-m", "tightkv", "run", *words, **variables)


def environment_of(result):
    assert (result.returncode, result.stderr) == (0, "")
    return dict(entry.split("=", 1) for entry in result.stdout.split("\0")[:-1])


def compiled(folder, *flags, body="return 7;"):
    (folder / "main.c").write_text(f"#include <stdio.h>\nint main(void) {{ {body} }}")
    subprocess.run(["cc", *flags, "main.c", "-o", "program"], cwd=folder, check=True)
    return folder / "program"


def test_flags_come_before_the_users_variables_and_those_before_defaults():
    found = environment_of(
        run("--recent", "0", "--", *SHOW, TIGHTKV_RECENT="bad", TIGHTKV_VALUE_FORMAT="int2")
    )
    assert [found[name] for name in HOST_VARIABLES.values()] == ["", "int2", "0", "", "", "", ""]
    assert found["LD_PRELOAD"] == str(tightkv.llama_cpp.library_path())
    assert found["GGML_BACKEND_PATH"] == found["LD_PRELOAD"]


def test_the_users_libraries_stay():
    found = environment_of(run(*SHOW, LD_PRELOAD="libm.so.6", GGML_BACKEND_PATH="theirs.so"))
    assert found["LD_PRELOAD"] == f"libm.so.6:{tightkv.llama_cpp.library_path()}"
    assert found["GGML_BACKEND_PATH"] == "theirs.so"


@pytest.mark.parametrize("separator", [["--"], []])
def test_the_command_gets_its_arguments_as_typed(separator):
    words = ["--format", "x", "--", "", "a b", "-h"]
    assert run(*separator, "printf", "%s|", *words).stdout == "|".join(words) + "|"


def test_it_becomes_the_command():
    result = run("sh", "-c", "echo $PPID; exit 42")
    assert (result.returncode, int(result.stdout)) == (42, os.getpid())


@pytest.mark.parametrize("number", [signal.SIGPIPE, signal.SIGXFSZ, signal.SIGTERM])
def test_signals_have_their_usual_effect(number):
    assert run("sh", "-c", f"ulimit -c 0; kill -{int(number)} $$").returncode == -number


def test_it_imports_nothing_heavy():
    imported = python("-X", "importtime", "-m", "tightkv", "run", "true").stderr.split()
    assert "tightkv._cli" in imported
    assert {"torch", "transformers", "llama_cpp", "matplotlib"}.isdisjoint(imported)


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        ([], {}, "no command was given"),
        (["--"], {}, "no command was given"),
        (["false"], {"TIGHTKV_FORMAT": "q4\x1b"}, 'TIGHTKV_FORMAT is "q4\\x1b"; use one of exact'),
        (["false"], {"TIGHTKV_VALUE_FORMAT": "f16"}, 'TIGHTKV_VALUE_FORMAT is "f16"'),
        (["false"], {"TIGHTKV_RECENT": "-1"}, 'TIGHTKV_RECENT is "-1"; use a whole number'),
        (["false"], {"TIGHTKV_RECENT": "9" * 30}, 'TIGHTKV_RECENT is "999'),
        (["false"], {"TIGHTKV_SKIP_VALUES": "true"}, 'TIGHTKV_SKIP_VALUES is "true"; use 0 or 1'),
        (
            ["false"],
            {"TIGHTKV_WORKING_SET": "10"},
            'TIGHTKV_WORKING_SET is "10"; use a share above',
        ),
        (["--working-set", "0", "false"], {}, '"0"; use a share above 0 and at most 1'),
        (["false"], {"TIGHTKV_FORMAT": "caf\udce9"}, 'TIGHTKV_FORMAT is "caf'),
    ],
)
def test_a_bad_setting_is_refused_at_once(words, variables, message, monkeypatch, capsys):
    monkeypatch.setattr(os, "execvpe", lambda *_: pytest.fail("the command ran"))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["run", *words]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "mode", "status", "message"),
    [
        (None, 0, 127, "was not found; give its path"),
        ("#!/bin/sh\n", 0o644, 126, "Permission denied"),
        ("#!/no/such/shell\n", 0o755, 127, "the interpreter that"),
    ],
)
def test_a_command_that_cannot_start_has_a_shells_status(text, mode, status, message, tmp_path):
    program = tmp_path / "program"
    if text:
        program.write_text(text)
        program.chmod(mode)
    result = run(program)
    assert result.returncode == status
    assert message in result.stderr


def holding(folder, *texts, flags=()):
    """A program with those strings in it."""
    body = "".join(f"puts({json.dumps(text)});" for text in texts)
    return compiled(folder, *flags, body=f"{body} return 7;")


@pytest.mark.parametrize("flags", [["-static"], []], ids=["whole", "ggml"])
def test_a_static_host_is_told_of_and_still_runs(tmp_path, flags):
    result = run(holding(tmp_path, GGML, flags=flags))
    assert result.returncode == 7
    assert "cannot load the plugin, because ggml is statically linked" in result.stderr
    assert "-DBUILD_SHARED_LIBS=ON" in result.stderr


@pytest.mark.parametrize(
    ("name", "texts", "remedy"),
    [("llama-server", ["iq4_ks"], "ik_llama.cpp's ggml"), ("ollama", [], "Ollama 0.30 or later")],
)
def test_a_host_that_no_other_build_would_help_gets_its_own_remedy(tmp_path, name, texts, remedy):
    errors = run(holding(tmp_path, GGML, *texts).rename(tmp_path / name), "serve").stderr
    assert remedy in errors
    assert "BUILD_SHARED_LIBS" not in errors


def test_a_static_launcher_gets_no_warning_and_its_child_gets_the_plugin(tmp_path):
    start = 'execlp("cat", "cat", "/proc/self/maps", NULL);'
    result = run(compiled(tmp_path, "-static", "-include", "unistd.h", body=start))
    assert result.stderr == ""
    assert str(tightkv.llama_cpp.library_path()) in result.stdout


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("ollama run llama3", "`tightkv install` and restart Ollama"),
        ("ollama", "only talks to Ollama's server"),
        ("ollama serve", None),
        ("docker run ollama/ollama", "in a container"),
        ("podman compose up", "in a container"),
        ("systemctl restart ollama", "a service manager"),
        ("systemd-run --user llama-server", "a service manager"),
        ("systemd-run --user --scope llama-server", None),
        ("service ollama restart", "a service manager"),
        ("service --port 8080", None),
        ("koboldcpp-linux-x64 model.gguf", "a static build"),
        ("ssh server llama-server", "on another machine"),
        ("sudo llama-server", "put it first"),
        ("nice -n 5 env A=1 ollama run llama3", "'ollama' cannot load the plugin"),
        ("timeout 5 ollama serve", None),
        ("llama-server --alias docker", None),
    ],
)
def test_a_model_that_runs_elsewhere_is_told_of(line, said, tmp_path, monkeypatch, capsys):
    started = []
    monkeypatch.setattr("tightkv._cli.run._become", lambda words, _: started.append(words))
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in {line.split()[0], "env", "ollama", "docker"}:
        (tmp_path / name).touch(0o755)
    with pytest.raises(SystemExit):
        main(["run", *line.split()])
    assert started == [line.split()]
    errors = capsys.readouterr().err
    assert said in errors if said else errors == ""


def test_each_obstacle_is_named(tmp_path, monkeypatch):
    from tightkv._cli._executable import obstacle

    plugin = tightkv.llama_cpp.library_path()
    program = compiled(tmp_path)
    program.chmod(0o4755)
    assert obstacle(program, plugin) is None  # Its owner gains nothing.
    monkeypatch.setattr(os, "getuid", lambda: program.stat().st_uid + 1)
    assert "is set-uid" in obstacle(program, plugin)

    program.chmod(0o755)
    contents = bytearray(program.read_bytes())
    struct.pack_into("<H", contents, 18, 243)  # e_machine
    program.write_bytes(contents)
    assert "it is for 64-bit RISC-V" in obstacle(program, plugin)

    program.write_bytes(contents[:40])
    assert obstacle(program, plugin) is None


def test_the_plugin_loads_from_a_path_with_a_space(tmp_path):
    (tmp_path / "a b").mkdir()
    plugin = shutil.copy(tightkv.llama_cpp.library_path(), tmp_path / "a b")
    moved = f"""
import pathlib, tightkv._cli, tightkv._plugin
tightkv._plugin._LIBRARY = pathlib.Path({plugin!r})
tightkv._cli.main(["run", "cat", "/proc/self/maps"])
"""
    assert plugin in python("-c", moved).stdout


def test_a_plugin_that_cannot_be_preloaded_gets_an_error(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(os, "execvpe", lambda *_: pytest.fail("the command ran"))
    monkeypatch.setattr(_plugin, "_LIBRARY", plugin := Path(tmp_path, "a:b.so"))
    assert main(["run", "false"]) == 1
    assert "is missing; install tightkv again" in capsys.readouterr().err
    plugin.touch()
    assert main(["run", "false"]) == 1
    assert "has no colon" in capsys.readouterr().err
    monkeypatch.setattr(sys, "platform", "freebsd14")
    assert main(["run", "false"]) == 1
    assert "no llama.cpp plugin for freebsd14" in capsys.readouterr().err


def test_on_a_mac_the_plugin_is_inserted_after_the_users_libraries(tmp_path, monkeypatch):
    started = {}
    monkeypatch.setattr("tightkv._cli.run._become", lambda _, variables: started.update(variables))
    monkeypatch.setattr(_plugin, "_LIBRARY", plugin := tmp_path / "a b.so")
    plugin.touch()
    monkeypatch.setenv("DYLD_INSERT_LIBRARIES", "theirs.dylib")
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(SystemExit):
        main(["run", "llama-server"])
    assert started["DYLD_INSERT_LIBRARIES"] == f"theirs.dylib:{plugin}"
    assert started["GGML_BACKEND_PATH"] == str(plugin)
    assert "LD_PRELOAD" not in started


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"format": "q4_0"}, ValueError),
        ({"value_format": ""}, ValueError),
        ({"recent": -1}, ValueError),
        ({"recent": "8"}, TypeError),
        ({"format": ["int4"]}, TypeError),
        ({"recent": [8]}, TypeError),
        ({"working_set": 2}, ValueError),
        ({"working_set": "0.1"}, TypeError),
    ],
)
def test_enable_refuses_a_bad_setting_and_changes_nothing(settings, error):
    before = dict(os.environ)
    with pytest.raises(error, match=r"format|recent|working_set"):
        tightkv.llama_cpp.enable(**settings)
    assert dict(os.environ) == before


def test_enable_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'tightkv\[llama-cpp\]'"):
        tightkv.llama_cpp.enable()


@needs_llama
def test_a_python_script_is_served_unchanged(tmp_path):
    model = tiny_gguf.write("llama", tmp_path / "model.gguf")
    result = run("--format", "int4", "--", sys.executable, "-c", GENERATE, model)
    assert result.returncode == 0
    assert "tightkv: serving 2 layers (0-1) of llama.cpp's cache in int4" in result.stderr


@needs_llama
def test_a_later_enable_replaces_every_setting(tmp_path):
    model = tiny_gguf.write("llama", tmp_path / "model.gguf")
    script = "from tightkv.llama_cpp import enable\n"
    script += f"enable('int4', value_format='int2', working_set=0.1){GENERATE}enable(){GENERATE}"
    first, second = (
        line for line in python("-c", script, model).stderr.splitlines() if "tightkv:" in line
    )
    assert "int4" in first
    assert first.endswith("with a working set of 0.1")
    assert second.endswith("in int8")


@needs_llama
def test_the_manuals_example_is_served(tmp_path, monkeypatch):
    """In a process of its own, since the plugin stays in one for good."""
    monkeypatch.chdir(tmp_path)
    tiny_gguf.write("llama", tmp_path / "model.gguf")
    (example,) = blocks("docs/llama-cpp.md", "py")
    result = python("-c", example)
    assert result.returncode == 0
    assert "tightkv: serving 2 layers (0-1) of llama.cpp's cache in int4" in result.stderr


@pytest.mark.parametrize(
    ("size", "valid"),
    [
        ("20GB", True),
        ("1.5 gib", True),
        ("500m", True),
        ("20", False),
        ("GB", False),
        ("-1GB", False),
        ("1.2.3GB", False),
        ("20GBs", False),
        ("99999999TB", False),
    ],
)
def test_a_stores_size_is_checked_before_the_command_starts(tmp_path, size, valid):
    result = run("--store", tmp_path, f"--store-size={size}", "--", "true")
    assert result.returncode == (0 if valid else 1)
    assert valid or f'"{size}"; use a size' in result.stderr


def test_a_store_is_named_so_that_any_child_finds_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for given in "caf\u00e9 $x", "~/caf\u00e9 $x":
        found = environment_of(run("--store", given, "--", *SHOW, HOME=str(tmp_path)))
        assert found["TIGHTKV_STORE"] == str(tmp_path / "caf\u00e9 $x")


def test_a_store_that_cannot_be_trusted_is_refused_before_the_command_starts(tmp_path):
    (tmp_path / "file").touch()
    for mode in 0o770, 0o757, 0o1777:
        (tmp_path / oct(mode)).mkdir()
        (tmp_path / oct(mode)).chmod(mode)
    for words, cause in [
        *((["--store", folder], "other users can write to") for folder in tmp_path.glob("0o*")),
        (["--store", tmp_path / "file"], "is a file"),
        (["--store", ""], "is no path"),
        (["--store", "redis://:secret@host"], "tightkv store copy"),
        (["--store-size", "1GB"], "no store"),
    ]:
        result = run(*words, "--", "echo", "started")
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
        assert cause in result.stderr
        assert "secret" not in result.stderr
