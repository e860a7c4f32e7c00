"""The plugin's DLL, copied beside a llama-server.exe that runs under wine. See `.ci/windows`."""

import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest

from llama_cpp_plugin.server import (
    Server,
    assert_alike,
    free_port,
    log_probabilities,
    needs_server,
    request_for,
    text,
)
from llama_cpp_plugin.soak import Soak
from llama_cpp_plugin.stored import CHECKED, entries_in, news_in, reused_in
from llama_cpp_plugin.test_server_soak import MOST_KL, REQUESTS, RESTARTS
from llama_cpp_plugin.twins import EXACT, assert_only_serves
from llama_process import PATIENCE, Process

PROGRAM = os.environ.get("TIGHTKV_WINDOWS_SERVER")
PLUGIN = os.environ.get("TIGHTKV_WINDOWS_PLUGIN")
pytestmark = pytest.mark.skipif(not PROGRAM, reason="TIGHTKV_WINDOWS_SERVER is not set")

ODD = "Zoë's 山 🙂"  # No code page has all of these.
FLAGS = "--threads", 1, "--poll", 0, "--ctx-size", 4096
RNG = np.random.default_rng(0)
SYSTEM = text(RNG, 700)
FIRST, SECOND = (request_for(SYSTEM + letter + text(RNG, 25), "abc") for letter in "ab")


def on_windows(word):
    return str(PureWindowsPath("Z:", word) if isinstance(word, Path) else word)


class WindowsServer(Server):
    def __init__(self, folder, model, options=FLAGS, **variables):
        self.port = free_port()
        address = "--host", "127.0.0.1", "--port", self.port, "--offline"
        command = "wine", folder / "llama-server.exe", "--model", model, *address, *options
        settings = {f"TIGHTKV_{name}": on_windows(value) for name, value in variables.items()}
        # Wine reads the names of files in the locale's encoding.
        environment = settings | {"LC_ALL": "C.UTF-8", "WINEDEBUG": "-all"}
        Process.__init__(
            self, list(map(on_windows, command)), environment, stdout=subprocess.DEVNULL
        )

    def plugin_lines(self, start=0):
        return [line.removesuffix("\r") for line in super().plugin_lines(start)]


def answer(server, request):
    server.wait_until(server.healthy)
    return server.call("/completion", request)


def interrupt(server):
    """Ctrl-C, on which llama-server exits by itself."""
    server.child.send_signal(signal.SIGINT)
    assert server.child.wait(PATIENCE) == 0, server.obituary()


@pytest.fixture(scope="module")
def stock_folder():
    return Path(PROGRAM).resolve().parent


@pytest.fixture
def folder(stock_folder, tmp_path):
    installed = shutil.copytree(stock_folder, tmp_path / ODD)
    shutil.copy(PLUGIN, installed / "ggml-cpu-tightkv.dll")
    yield installed
    shutil.rmtree(installed)


def configure(folder, *lines):
    """As Notepad may save it."""
    (folder / "tightkv.conf").write_text("\r\n".join(lines), encoding="utf-8-sig")


def test_the_file_exports_only_c_and_needs_only_windows():
    headers = subprocess.check_output(["objdump", "--private-headers", PLUGIN], text=True)
    needed = {name.lower() for name in re.findall(r"DLL Name: (\S+)", headers)}
    assert needed == {"advapi32.dll", "kernel32.dll", "msvcrt.dll"}
    exported = set(re.findall(r"^\t\[ *\d+\] (\w+)$", headers, re.M))
    assert exported == {"ggml_backend_init", "ggml_backend_score", "tightkv_llama_plugin"}


@pytest.mark.parametrize("name", ["llama", "gpt-oss", "deepseek2"])
def test_exact_gives_stocks_answers_and_reuses_a_prompt_after_a_restart(
    stock_folder, folder, model, name
):
    configure(folder, "format = exact", f"store = {ODD}\\prompts")
    with WindowsServer(stock_folder, model(name)) as stock:
        for request, reused in (FIRST, 0), (SECOND, len(SYSTEM) - CHECKED):
            with WindowsServer(folder, model(name)) as ours:
                assert_alike(answer(stock, request), answer(ours, request))
                interrupt(ours)
                lines = ours.plugin_lines()
            assert reused_in(lines) == reused
            assert_only_serves([line for line in lines if " reused " not in line])
    assert entries_in(folder / ODD / "prompts")
    assert (folder / ODD / "prompts/.tightkv-index/index.sqlite").stat().st_size > 0


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_the_last_answer_is_stored_however_the_server_ends(folder, model, ending):
    """It is written after half a second of rest, or on the way out. Ollama kills its server."""
    configure(folder, "store = prompts")
    with WindowsServer(folder, model("llama")) as first:
        answer(first, request_for(SYSTEM[:600], SYSTEM[600:]))
        interrupt(first) if ending == "exit" else time.sleep(5)
    with WindowsServer(folder, model("llama")) as second:
        answer(second, SECOND)
        assert reused_in(second.plugin_lines()) >= len(SYSTEM) - CHECKED - 17
        assert not news_in(second.plugin_lines())


def test_a_variant_of_the_cpu_back_end_is_found_as_in_llama_cpps_archives(folder, model):
    (folder / "ggml-cpu.dll").rename(folder / "ggml-cpu-x64.dll")
    (folder / "ggml-cpu-broken.dll").write_text("no library")
    with WindowsServer(folder, model("llama")) as ours:
        answer(ours, FIRST)
        [line] = ours.plugin_lines()
    assert line.endswith("in int8")


@pytest.mark.parametrize(
    ("setting", "fault"),
    [("format = int5", 'format is "int5"'), ("store = é", 'the path "?" is not UTF-8')],
)
def test_with_bad_settings_the_host_runs_as_stock(stock_folder, folder, model, setting, fault):
    (folder / "tightkv.conf").write_text(f"\r\n{setting}", encoding="cp1252")
    with (
        WindowsServer(stock_folder, model("llama")) as stock,
        WindowsServer(folder, model("llama")) as ours,
    ):
        assert np.array_equal(*(log_probabilities(answer(one, FIRST)) for one in (stock, ours)))
        [line] = ours.plugin_lines()
    assert f"tightkv.conf, line 2: {fault}" in line


@needs_server
def test_a_store_from_linux_is_a_clean_miss_and_both_systems_can_share_it(
    stock_folder, folder, model, store
):
    """Linux knows a model by its file, and Windows by the weights in memory."""

    def on_linux(request):
        with Server(model("llama"), FLAGS, "exact", store) as server:
            answer(server, request)
            interrupt(server)
            assert not news_in(server.plugin_lines())
            return reused_in(server.plugin_lines())

    assert on_linux(FIRST) == 0
    assert entries_in(store)
    with WindowsServer(stock_folder, model("llama")) as stock:
        for request, reused in (SECOND, 0), (FIRST, len(SYSTEM) - CHECKED):
            with WindowsServer(folder, model("llama"), FORMAT="exact", STORE=store) as ours:
                assert_alike(answer(stock, request), answer(ours, request))
                interrupt(ours)
                assert reused_in(ours.plugin_lines()) == reused
                assert not news_in(ours.plugin_lines())
    assert on_linux(SECOND) == len(SYSTEM) - CHECKED


def test_the_soak(stock_folder, folder, model, tmp_path):
    def start(model, options, format, store):
        options = *options, "--threads", 2, "--poll", 0
        if format is None:
            return WindowsServer(stock_folder, model, options)
        return WindowsServer(folder, model, options, FORMAT=format, STORE=store)

    limits = MOST_KL | {"exact": 10 * EXACT}
    source = text(np.random.default_rng(0), 20_000)
    soak = Soak(model("llama"), source, limits, tmp_path, folder / "prompts", server=start)
    soak.run(REQUESTS, RESTARTS)
    for format, most in limits.items():
        losses = [np.median(period["kl", format]) for period in soak.periods]
        print(f"\n{format}: {soak.requests} requests, the worst life's median KL {max(losses):.1e}")
        assert max(losses) < most
    assert entries_in(folder / "prompts")
