"""A real llama-server with a store, which its clients know nothing of."""

import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from llama_cpp_plugin.server import Server, assert_alike, needs_server, request_for, text
from llama_cpp_plugin.stored import CHECKED, news_in, reused_in
from systems import linux_only

pytestmark = needs_server

RNG = np.random.default_rng(0)
SYSTEM = text(RNG, 1300)
QUESTIONS = [letter + text(RNG, 25) for letter in "abcdef"]


class Pair:
    def __init__(self, stock, ours):
        self.stock, self.ours = stock, ours

    def ask(self, *prompts, answer="abc", **options):
        """At once. Returns how many tokens came from the store."""
        before = reused_in(self.ours.plugin_lines())
        requests = [request_for(prompt, answer, **options) for prompt in prompts]
        with ThreadPoolExecutor(len(prompts)) as pool:
            replies = [
                list(pool.map(server.call, ["/completion"] * len(prompts), requests))
                for server in (self.stock, self.ours)
            ]
        for stock, ours in zip(*replies, strict=True):
            assert_alike(stock, ours)
        return reused_in(self.ours.plugin_lines()) - before


@pytest.fixture
def life(model, store):
    """Of two servers. That with the store ends by SIGTERM."""

    @contextlib.contextmanager
    def live(name, *options):
        options = "--threads", 1, "--poll", 0, "--ctx-size", 8192, *options
        with (
            Server(model(name), options) as stock,
            Server(model(name), options, "exact", store) as ours,
        ):
            for server in stock, ours:
                server.wait_until(server.healthy)
            yield Pair(stock, ours)
            ours.child.terminate()
            assert ours.child.wait(60) == 0
            assert not news_in(ours.plugin_lines())

    return live


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama", []),
        ("gemma2", []),
        ("gpt-oss", []),
        ("deepseek2", []),
        ("llama", ["-fa", "off"]),
        ("llama", ["-ctk", "f32"]),
    ],
    ids=str,
)
def test_a_restart_reads_only_the_new_question(life, name, flags):
    with life(name, *flags) as first:
        assert first.ask(SYSTEM + QUESTIONS[0]) == 0
    with life(name, *flags, "--ubatch-size", 200) as second:
        assert second.ask(SYSTEM + QUESTIONS[1]) >= len(SYSTEM) - CHECKED


@pytest.mark.parametrize("name", ["lfm2", "mamba"])
def test_a_recurrent_model_reuses_whole_batches(life, name):
    with life(name, "--ubatch-size", 128) as first:
        first.ask(SYSTEM + QUESTIONS[0])
    with life(name, "--ubatch-size", 128) as second:
        assert second.ask(SYSTEM + QUESTIONS[1]) >= len(SYSTEM) - 3 * 128


@linux_only
def test_slots_that_start_together_all_hit_and_the_status_counts_them(life):
    with life("llama") as first:
        first.ask(SYSTEM + QUESTIONS[0])
    with life("llama") as second:
        reused = second.ask(*(SYSTEM + question for question in QUESTIONS[1:4]))
        assert reused >= 3 * (len(SYSTEM) - 3 * CHECKED)
        status = subprocess.check_output([sys.executable, "-m", "tightkv", "status", "--json"])
        [host] = [each for each in json.loads(status) if each["pid"] == second.ours.child.pid]
        assert host["reused_tokens"] >= reused


@pytest.mark.parametrize("prompt_cache", [[], ["--cache-ram", 0]], ids=["default", "none"])
def test_chats_that_take_turns_in_one_slot_are_never_read_again(life, prompt_cache):
    rng = np.random.default_rng(1)
    chats = [letter + text(rng, 300) for letter in "abc"]
    with life("llama", "--parallel", 1, *prompt_cache) as pair:
        for turn in range(12):
            held, answer = len(chats[turn % 3]), text(rng, 40)
            chats[turn % 3] += text(rng, 50)
            reused = pair.ask(chats[turn % 3], answer=answer)
            if prompt_cache and turn >= 3:
                assert reused >= held - CHECKED - 17
            chats[turn % 3] += answer
    with life("llama") as pair:
        for chat in chats:
            assert pair.ask(chat + QUESTIONS[0]) >= len(chat) - CHECKED - 17


def test_a_draft_model_has_its_prompt_stored_too(life, model):
    draft = "--spec-type", "draft-simple", "--model-draft", model("qwen3")
    with life("llama", *draft) as first:
        first.ask(SYSTEM + QUESTIONS[0], answer="abcdefghij")
    with life("llama", *draft) as second:
        assert second.ask(SYSTEM + QUESTIONS[1], answer="abcdefghij") >= 2 * (len(SYSTEM) - CHECKED)
