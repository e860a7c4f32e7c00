"""tightkv.conf, as the plugin reads it under the name that it has in a host's folder."""

import shutil

import pytest

from llama_process import Context, Worker
from tightkv import llama_cpp
from tightkv._installing.settings_file import with_settings


@pytest.fixture
def folder(tmp_path):
    """The host's CPU back end is linked in, so any file can stand for it."""
    host = tmp_path / "my hôst"
    host.mkdir()
    shutil.copy(llama_cpp.library_path(), host / "libggml-cpu-tightkv.so")
    (host / "libggml-cpu.so").touch()
    return host


@pytest.fixture
def lines_with(folder, model):
    """What the plugin says as a context reads a prompt."""

    def read(settings, **variables):
        if settings is not None:
            (folder / "tightkv.conf").write_bytes(settings)
        environment = {f"TIGHTKV_{name}": text for name, text in variables.items()}
        with Worker(plugin=False, environment=environment) as host:
            host.call("load_backend", folder / "libggml-cpu-tightkv.so")
            Context(host, model("llama"), **variables).logits([(5, [0])] * 200)
            return host.plugin_lines()

    return read


@pytest.mark.parametrize(
    "settings",
    [
        b"format=int3\nvalue_format = int2",
        b'\xef\xbb\xbfformat = "int3" # "small"\r\n\r\n\t# caf\xe9\r\nstore =\r\n'
        b"--value-format\t=\t'int2'  \r\n",
        b"TIGHTKV_FORMAT = int3\t# small\rTIGHTKV_VALUE_FORMAT=int2\r",
    ],
    ids=["plain", "windows", "variables"],
)
def test_every_way_of_saving_it_means_the_same(lines_with, settings):
    [line] = lines_with(settings)
    assert line.startswith("tightkv: serving")
    assert "int3" in line
    assert "int2" in line


def test_no_file_and_the_template_both_give_the_defaults(lines_with, folder):
    [line] = lines_with(None)
    assert line.endswith("in int8")
    assert lines_with(with_settings(folder / "tightkv.conf", {})) == [line]


def test_a_variable_overrides_its_line_alone(lines_with):
    [line] = lines_with(b"format = wrong\nvalue_format = int2", FORMAT="int4")
    assert "int4" in line
    assert "int2" in line


def test_a_relative_store_lies_beside_the_file(lines_with, folder):
    lines_with(with_settings(folder / "tightkv.conf", {"store": "prompts #1 'é'"}))
    assert (folder / "prompts #1 'é'").is_dir()


def test_a_second_copy_of_the_plugin_stays_out(folder, model):
    (folder / "tightkv.conf").write_text("format = int3")
    with Worker(plugin=False) as host:
        for copy in folder / "libggml-cpu-tightkv.so", llama_cpp.library_path():
            host.call("load_backend", copy)
        Context(host, model("llama")).logits([(5, [0])] * 20)
        [line] = host.plugin_lines()
    assert line.endswith("in int3")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (b"\r\n# a\r\nformat = int5", 'line 3: format is "int5"'),
        (b"\nfromat = int4", 'line 2: there is no setting "fromat"; use one of format,'),
        (b"format int4", 'line 1: "format int4" is no setting'),
        (b"format = int4\nformat = int8", "line 2: format is set a second time"),
        (b'store = "a b', 'line 1: the value "a b has no closing quote'),
        (b"working_set = 0,2", 'line 1: working_set is "0,2"'),
        ("format = int4".encode("utf-16"), "line 1: the file is UTF-16"),
        (b"#" * 70_000, "has 70000 bytes"),
    ],
    ids=range(8),
)
def test_a_bad_file_gives_one_line_and_the_host_runs_on_its_own_cache(lines_with, settings, cause):
    [line] = lines_with(settings)
    assert line.startswith("tightkv: leaving every layer to llama.cpp's own cache, because /")
    assert "/tightkv.conf" in line
    assert cause in line
