"""The real llama-server on loopback, for as long as a `with` block lasts."""

import collections
import contextlib
import http.client
import json
import os
import shutil
import socket
import string
import subprocess
import sys
import time

import numpy as np
import pytest

from llama_cpp_plugin.twins import EXACT, assert_only_serves, divergence
from llama_process import PATIENCE, Process
from tiny_gguf import VOCABULARY

PROGRAM = os.environ.get("TIGHTKV_LLAMA_SERVER") or shutil.which("llama-server")
RECENT_PORTS = collections.deque(maxlen=16)
needs_server = pytest.mark.skipif(
    not PROGRAM, reason="llama-server is not on PATH, and TIGHTKV_LLAMA_SERVER is not set"
)


def text(rng, count):
    """Each letter is a token."""
    return "".join(rng.choice(list(string.ascii_letters), count))


def tokens(letters):
    return [VOCABULARY.index(letter) for letter in letters]


def request_for(prompt, answer, **options):
    """A grammar dictates the answer, so that no near-tie can send two servers different ways."""
    forced = {"grammar": f'root ::= "{answer}"', "n_predict": len(answer), "temperature": 0}
    return {"prompt": tokens(prompt), "n_probs": len(VOCABULARY)} | forced | options


def log_probabilities(reply):
    """The model's own, before the grammar. Tokens that came from a draft have none."""
    rows = [step["top_logprobs"] for step in reply["completion_probabilities"]]
    by_token = [sorted(row, key=lambda entry: entry["id"]) for row in rows if row]
    return np.array([[entry["logprob"] for entry in row] for row in by_token])


def assert_alike(stock, ours):
    assert ours["content"] == stock["content"], (stock["content"], ours["content"])
    found = divergence(log_probabilities(stock), log_probabilities(ours))
    assert found.mean() < EXACT, f"the mean KL is {found.mean():.2g}"
    # Some releases sum values in float16, which alone takes a rare token's KL to 1e-5.
    assert found.max() < 3 * EXACT, f"KL is {found.max():.2g} at token {found.argmax()}"


def free_port():
    """None that was given lately, since a server that is still starting has not taken its port."""
    while True:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        if port not in RECENT_PORTS:
            RECENT_PORTS.append(port)
            return port


class Server(Process):
    def __init__(self, model, options, format=None, store=None):
        """With no format, it is stock."""
        self.port = free_port()
        settings = ["--format", format, *(["--store", store] if store else [])]
        run = [sys.executable, "-m", "tightkv", "run", *settings, "--"] if format else []
        address = ["--host", "127.0.0.1", "--port", self.port, "--offline"]
        command = [*run, PROGRAM, "--model", model, *address, *options]
        super().__init__(list(map(str, command)), stdout=subprocess.DEVNULL)

    @contextlib.contextmanager
    def open(self, path, body=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        with contextlib.closing(connection):
            data = None if body is None else json.dumps(body)
            connection.request("GET" if body is None else "POST", path, data)
            with connection.getresponse() as response:
                yield response

    def call(self, path, body=None):
        try:
            with self.open(path, body) as response:
                reply = json.load(response)
        except OSError as error:
            raise RuntimeError(self.errors()[-3000:]) from error
        assert response.status == 200, (reply, self.errors()[-3000:])
        return reply

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert self.alive(), self.obituary()
            assert time.monotonic() < deadline, self.errors()[-3000:]
            time.sleep(0.02)

    def healthy(self):
        with contextlib.suppress(ConnectionError), self.open("/health") as response:
            return response.status == 200
        return False

    def idle(self):
        return not any(slot["is_processing"] for slot in self.call("/slots"))

    def hang_up(self, request, events):
        """Streams an answer, and closes the connection after so many of its tokens."""
        with self.open("/completion", request | {"stream": True}) as response:
            for _ in range(events):
                line = response.readline() + response.readline()
                assert line.startswith(b"data: "), line


class Servers:
    """A stock server and one under `tightkv run`, which get the same requests."""

    def __init__(self, stock, ours):
        self.stock, self.ours = stock, ours

    def __iter__(self):
        return iter((self.stock, self.ours))

    def call(self, path, body):
        replies = [server.call(path, body) for server in self]
        assert_only_serves(self.ours.plugin_lines())
        return replies

    def complete(self, prompt, answer, **options):
        """Compares each token's probabilities, and returns the reply of the plugin's server."""
        stock, ours = self.call("/completion", request_for(prompt, answer, **options))
        assert ours["content"] == answer, ours["content"]
        assert_alike(stock, ours)
        return ours

    def reused(self, prompt, answer, **options):
        """As `complete`, but returns how many tokens of the prompt came from the cache."""
        return self.complete(prompt, answer, **options)["timings"]["cache_n"]


@contextlib.contextmanager
def running(model, *options):
    options = "--threads", 1, "--threads-http", 6, "--ubatch-size", 96, "--poll", 0, *options
    with Server(model, options) as stock, Server(model, options, "exact") as ours:
        for server in stock, ours:
            server.wait_until(server.healthy)
        yield Servers(stock, ours)


def four_slots(unified):
    return ["--parallel", 4, "--ctx-size", 2048, "--kv-unified" if unified else "--no-kv-unified"]
