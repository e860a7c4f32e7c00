"""The installed plugin in a llama-server that is built, laid out and started as Ollama's is.

`.ci/hosts drop-in` builds that server: shared, with every CPU variant to load, and no OpenMP.
"""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from llama_cpp_plugin.server import (
    Server,
    assert_alike,
    free_port,
    log_probabilities,
    request_for,
    text,
)
from llama_cpp_plugin.stored import reused_in
from llama_cpp_plugin.twins import assert_only_serves
from llama_process import Process
from tightkv import llama_cpp
from tightkv._cli import main
from tightkv._installing import ollama
from tightkv._users import User, acting_as

BUILT = os.environ.get("TIGHTKV_LOADING_SERVER")
pytestmark = pytest.mark.skipif(not BUILT, reason="TIGHTKV_LOADING_SERVER is not set")

FLAGS = (
    "--host 127.0.0.1 --no-webui --offline -c 1024 -np 1 --log-verbosity 4 --no-log-prefix "
    "--no-log-timestamps -b 512 -ub 512 --flash-attn auto --context-shift --keep 4 -t 1"
)
PROMPT = text(np.random.default_rng(0), 600)
REQUEST = request_for(PROMPT, "answer")


class Runner(Server):
    """Ollama kills it to unload a model, as leaving a `with` block does."""

    def __init__(self, folder, model, *flags, through=(), environment=None, **how):
        self.port = free_port()
        command = [*through, folder / "llama-server", "--model", model, "--port", self.port]
        variables = {"LD_LIBRARY_PATH": str(folder)} | (environment or {})
        words = list(map(str, [*command, *FLAGS.split(), *flags]))
        Process.__init__(self, words, variables, stdout=subprocess.DEVNULL, **how)
        self.wait_until(self.healthy)

    def answer(self, request=REQUEST):
        return self.call("/completion", request)

    def cpu_backends(self):
        mapped = Path(f"/proc/{self.child.pid}/maps").read_text()
        return set(re.findall(r"/(libggml-cpu(?!-tightkv)[^/]*\.so)$", mapped, re.M))

    def reused(self):
        return reused_in(self.plugin_lines())


@pytest.fixture
def root():
    """Other users cannot enter pytest's folders."""
    with tempfile.TemporaryDirectory(suffix=" é") as name:
        os.chmod(name, 0o755)
        yield Path(name)


@pytest.fixture
def folder(root, monkeypatch):
    libraries = root / "lib/ollama"
    shutil.copytree(Path(BUILT).parent, libraries, symlinks=True)
    (root / "bin").mkdir()
    (root / "bin/ollama").touch(0o755)
    monkeypatch.setenv("PATH", f"{root / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setattr(ollama, "user_named", lambda _: None)
    return libraries


@pytest.fixture
def llama(model, root):
    return shutil.copy(model("llama"), root)


def install(*options):
    assert main(["install", *map(str, options)]) == 0


def entries_settle(runner, store):
    """Ollama unloads after idle minutes, in which the store's writer has long finished."""
    runner.wait_until(lambda: list(store.glob("*.tkv")))
    with contextlib.suppress(subprocess.TimeoutExpired):
        runner.child.wait(2)


def test_two_copied_files_give_stocks_answers_on_stocks_variant(folder, llama):
    with Runner(folder, llama) as stock:
        shutil.copy(llama_cpp.library_path(), folder / "libggml-cpu-tightkv.so")
        (folder / "tightkv.conf").write_text("format = exact\n")
        with Runner(folder, llama) as ours:
            assert_alike(stock.answer(), ours.answer())
            assert_only_serves(ours.plugin_lines())
            assert ours.cpu_backends() == stock.cpu_backends() > set()
            # Ollama counts any other name as a GPU's memory.
            assert re.search(r": +CPU\S* KV buffer size", ours.errors())


@pytest.mark.parametrize("flags", ["", "--cache-type-k q8_0 --cache-type-v q8_0"])
def test_it_gives_the_very_numbers_of_tightkv_run(folder, llama, flags):
    def answer(**how):
        with Runner(folder, llama, *flags.split(), **how) as runner:
            return log_probabilities(runner.answer()).tolist(), runner.plugin_lines()

    run = [sys.executable, "-m", "tightkv", "run", "--format", "int4", "--"]
    expected = answer(through=run)
    assert_only_serves(expected[1])
    install("--format", "int4")
    assert answer() == expected
    install("--format", "int2")
    assert answer(through=run) == expected


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_the_service_reuses_a_chat_after_every_unloading(folder, root, llama, monkeypatch, capsys):
    monkeypatch.setattr(ollama, "user_named", lambda name: User(54321, 54321, name, str(root)))
    store, rng, chat = root / "prompts", np.random.default_rng(1), PROMPT
    install("--format", "exact", "--store", store)
    with Runner(Path(BUILT).parent, llama) as stock:
        for life in range(4):
            known = len(chat)
            with Runner(folder, llama, user=54321, group=54321, extra_groups=[]) as service:
                for _ in range(5):
                    request = request_for(chat := chat + text(rng, 12), answer := text(rng, 4))
                    assert_alike(stock.answer(request), service.answer(request))
                    chat += answer
                assert service.reused() > known - 130 if life else service.reused() == 0
                capsys.readouterr()
                with acting_as(User(54322, 54321)):
                    assert main(["status", "--json"]) == 0
                [host] = json.loads(capsys.readouterr().out)
                assert (host["pid"], host["tokens"]) == (service.child.pid, len(chat) - 1)
                entries_settle(service, store)
            assert main(["store", "list", str(store)]) == 0


def test_a_device_that_comes_after_the_plugin_has_its_prompts_reused(folder, root, llama):
    """Ollama loads a GPU's back end after the CPU's. A device on loopback comes later yet."""
    install("--store", root / "prompts")
    port = free_port()
    [program] = folder.glob("*rpc-server")
    command = [program, "--host", "127.0.0.1", "--port", str(port), "--threads", "1"]
    flags = "--rpc", f"127.0.0.1:{port}", "-ngl", 99, "-ub", 64  # Only whole batches are reused.

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with Process(command, stdout=subprocess.DEVNULL) as device:
        Server.wait_until(device, is_listening)
        with Runner(folder, llama, *flags) as first:
            expected = first.answer()
            entries_settle(first, root / "prompts")
        with Runner(folder, llama, *flags) as second:
            assert_alike(expected, second.answer())
            assert second.reused() > 400


def test_with_bad_settings_the_host_runs_as_stock(folder, llama):
    with Runner(folder, llama) as stock:
        install()
        (folder / "tightkv.conf").write_text("\nformat = int5\n")
        with Runner(folder, llama) as ours:
            assert np.array_equal(*(log_probabilities(one.answer()) for one in (stock, ours)))
            [line] = ours.plugin_lines()
    assert 'lib/ollama/tightkv.conf, line 2: format is "int5"' in line


def test_a_host_that_we_do_not_know_runs_as_stock(folder, root, llama):
    """It is known by the names of its operations, among much else."""
    with Runner(folder, llama) as stock:
        expected = log_probabilities(stock.answer())
    install()
    base = (folder / "libggml-base.so").resolve()
    base.write_bytes(base.read_bytes().replace(b"\0SET_ROWS\0", b"\0PUT_ROWS\0"))
    with Runner(folder, llama) as ours:
        assert np.array_equal(log_probabilities(ours.answer()), expected)
        [line] = ours.plugin_lines()
    assert "this llama.cpp is unknown" in line


def test_nothing_is_taken_from_the_working_folder(folder, root, llama):
    working = root / "downloads"
    working.mkdir()
    (working / "tightkv.conf").write_text("format = int2\n")
    shutil.copy(llama_cpp.library_path(), working / "libggml-cpu-tightkv.so")
    shutil.copy(min(folder.glob("libggml-cpu-*.so")), working / "libggml-cpu.so")
    with Runner(folder, llama, cwd=working) as runner:
        runner.answer()
        assert runner.plugin_lines() == []
    install()
    for start in working, folder:
        with Runner(folder, llama, cwd=start) as runner:
            runner.answer()
            [line] = runner.plugin_lines()
        assert line.endswith("in int8")
