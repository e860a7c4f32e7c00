"""llama.cpp with BUILD_SHARED_LIBS=OFF, and the plugin linked in. See `.ci/hosts static`."""

import os
import subprocess
import sys

import pytest

from llama_cpp_plugin.app import assert_exact_and_reused_the_second_time, run_app
from llama_cpp_plugin.other_builds import BuiltServer, assert_exact_and_reused_after_a_restart
from llama_cpp_plugin.server import request_for
from llama_cpp_plugin.twins import assert_only_serves

SERVER, STOCK, APP = (os.environ.get(f"TIGHTKV_STATIC_{x}") for x in ("SERVER", "STOCK", "APP"))
pytestmark = pytest.mark.skipif(not SERVER, reason="TIGHTKV_STATIC_SERVER is not set")

RUN = [sys.executable, "-m", "tightkv", "run", "--format", "int4", "--"]


def test_it_gives_stocks_answers_and_reuses_a_prompt(model, store):
    settings = {"TIGHTKV_FORMAT": "exact", "TIGHTKV_STORE": str(store)}
    assert_exact_and_reused_after_a_restart([STOCK], [SERVER], model("llama"), settings)


@pytest.mark.parametrize("program", [SERVER, APP], ids=["server", "app"])
def test_it_needs_no_library_of_llama_cpps_or_ours(program):
    needed = subprocess.check_output(["readelf", "--dynamic", program], text=True)
    assert "libc.so" in needed
    assert not [name for name in ("libggml", "libllama", "libtightkv") if name in needed]


@pytest.mark.parametrize(("through", "format"), [([], "int8"), (RUN, "int4")], ids=["alone", "run"])
def test_it_is_served_once_and_with_no_warning(model, through, format):
    with BuiltServer([*through, SERVER], model("llama")) as server:
        server.wait_until(server.healthy)
        server.call("/completion", request_for("question", "answer"))
        assert "tightkv run:" not in server.errors()
        [line] = server.plugin_lines()
    assert_only_serves([line])
    assert line.endswith(f"in {format}")


def test_a_static_build_without_the_plugin_is_told_how_to_link_it():
    errors = subprocess.run([*RUN, STOCK, "--version"], capture_output=True, text=True).stderr
    assert "cmake/llama-cpp.cmake" in errors


def test_an_app_gives_its_own_settings_and_reuses_a_prompt(model, store):
    # A format that does not exist leaves the cache to llama.cpp.
    expected, [line] = run_app([APP], model("llama"), TIGHTKV_FORMAT="int5")
    assert "to llama.cpp's own cache" in line
    settings = {"TIGHTKV_FORMAT": "exact", "TIGHTKV_STORE": store}
    assert_exact_and_reused_the_second_time(
        expected, lambda: run_app([APP], model("llama"), **settings)
    )
