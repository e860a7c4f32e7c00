"""What must hold in each llama-server that `.ci/hosts` builds."""

import subprocess

import numpy as np

from llama_cpp_plugin.server import Server, assert_alike, free_port, request_for, text
from llama_cpp_plugin.stored import CHECKED, news_in, reused_in
from llama_cpp_plugin.twins import SERVING, layers
from llama_process import Process

SYSTEM = text(np.random.default_rng(0), 400)


class BuiltServer(Server):
    def __init__(self, command, model, environment=None):
        self.port = free_port()
        address = "--host", "127.0.0.1", "--port", self.port, "--offline"
        options = "--ctx-size", 1024, "--parallel", 1, "--threads", 1, "--threads-http", 2
        words = [*command, "--model", model, *address, *options, "--poll", 0]
        Process.__init__(self, list(map(str, words)), environment, stdout=subprocess.DEVNULL)


def assert_exact_and_reused_after_a_restart(stock_command, command, model, environment=None):
    """`command` must have a new store, and the format `exact`."""
    reused = []
    with BuiltServer(stock_command, model) as stock:
        stock.wait_until(stock.healthy)
        for question in "Why", "How":
            request = request_for(SYSTEM + question, "because")
            with BuiltServer(command, model, environment) as ours:
                ours.wait_until(ours.healthy)
                assert_alike(stock.call("/completion", request), ours.call("/completion", request))
                ours.child.terminate()
                assert ours.child.wait(60) == 0
                lines = ours.plugin_lines()
            assert layers(SERVING, lines) == [0, 1]
            assert not news_in(lines)
            reused.append(reused_in(lines))
        assert stock.plugin_lines() == []
    assert reused[0] == 0
    assert reused[1] >= len(SYSTEM) - CHECKED
