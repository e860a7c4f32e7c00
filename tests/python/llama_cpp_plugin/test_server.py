"""llama-server under `tightkv run`. Every completion is compared with a stock server's."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from llama_cpp_plugin.server import (
    assert_alike,
    four_slots,
    needs_server,
    request_for,
    running,
    text,
)
from llama_cpp_plugin.twins import SERVING, layers

pytestmark = needs_server


@pytest.fixture
def write(request):
    """Gives random text, and other text in each test, so that none finds another's cached."""
    rng = np.random.default_rng(list(request.node.name.encode()))
    return lambda count: text(rng, count)


@pytest.fixture(scope="module", params=[True, False], ids=["unified", "streams"])
def servers(request, model, tmp_path_factory):
    saving = "--slot-save-path", tmp_path_factory.mktemp("slots")
    with running(model("llama"), *four_slots(request.param), *saving) as pair:
        yield pair


def at_once(server, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: server.call("/completion", request), requests))


def test_parallel_requests(servers, write):
    requests = [request_for(write(count), write(40)) for count in (300, 5, 130, 64, 200, 90)]
    stock, ours = (at_once(server, requests) for server in servers)
    for replies in zip(stock, ours, strict=True):
        assert_alike(*replies)
    assert len({reply["id_slot"] for reply in ours}) == 4
    assert layers(SERVING, servers.ours.plugin_lines()) == [0, 1]


def test_a_conversation_reuses_its_prefix(servers, write):
    history = write(150)
    servers.complete(history, "a")
    for _ in range(3):
        prompt, answer = history + write(50), write(20)
        assert servers.reused(prompt, answer) >= len(history) - 1
        history = prompt + answer


def test_a_prompt_is_edited(servers, write):
    prompt = write(300)
    servers.complete(prompt, write(8))
    for position in 290, 192, 100:
        prompt = prompt[:position] + "#" + prompt[position + 1 :]
        assert servers.reused(prompt, write(16)) == position


def test_several_answers_share_a_prompt(servers, write):
    stock, ours = servers.call("/completion", request_for(write(200), write(16), n_cmpl=3))
    assert len(ours) == 3
    for replies in zip(stock, ours, strict=True):
        assert_alike(*replies)


def test_the_prompt_cache_brings_a_conversation_back(servers, write):
    prompts = [write(200) for _ in range(6)]  # More than there are slots.
    for prompt in prompts:
        servers.complete(prompt, "a")
    for prompt in prompts:
        assert servers.reused(prompt + write(10), write(12)) >= 200


def test_slots_are_saved_and_restored_by_either_server(servers, write):
    prompt = write(300)
    servers.complete(prompt, "a", id_slot=0)
    servers.stock.call("/slots/0?action=save", {"filename": "stock"})
    servers.ours.call("/slots/0?action=save", {"filename": "ours"})
    for slot, files in enumerate([("stock", "ours"), ("stock", "stock"), ("ours", "stock")]):
        servers.call("/slots/0?action=erase", {})
        for server, name in zip(servers, files, strict=True):
            reply = server.call(f"/slots/{slot}?action=restore", {"filename": name})
            assert reply["n_restored"] == 300
        assert servers.reused(prompt + write(5), write(16), id_slot=slot) >= 300


def test_chunks_are_reused_after_a_deletion(model, write, unified):
    with running(model("llama"), *four_slots(unified), "--cache-reuse", 32) as servers:
        a, b, c = write(100), write(120), write(90)
        servers.complete(a + "#" * 30 + b + "$" * 50 + c, write(8))
        assert servers.reused(a + b + c + "%", write(24)) == len(a + b + c)


def test_the_context_shifts(model, write):
    options = "--parallel", 2, "--no-kv-unified", "--ctx-size", 512, "--context-shift"
    with running(model("llama"), *options) as servers:
        bystander = write(200)
        servers.complete(bystander, "a", id_slot=1)
        assert servers.complete(write(230), write(180), n_keep=8, id_slot=0)["truncated"]
        assert servers.reused(bystander + write(5), write(16), id_slot=1) >= 200


def test_a_cancelled_request_leaves_its_prefix(model, write):
    with running(model("llama"), "--parallel", 1, "--ctx-size", 65536) as servers:
        prompt, start = write(200), write(10)
        endless = {"grammar": f'root ::= "{start}" [a-z]*', "n_predict": -1, "ignore_eos": True}
        for server in servers:
            server.hang_up(request_for(prompt, start, **endless), len(start))
            server.wait_until(server.idle)
        assert servers.reused(prompt + start + "#", write(24)) >= 209


@pytest.mark.parametrize("drafter", ["ngram", "model"])
def test_drafts_are_accepted_and_rejected(model, write, unified, drafter):
    options = {
        "ngram": ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 4],
        "model": ["--spec-type", "draft-simple", "-md", model("llama"), "--spec-draft-p-min", 0],
    }[drafter]
    with running(
        model("llama"), *four_slots(unified), "--spec-draft-n-max", 4, *options
    ) as servers:
        prompt = write(200)
        # The draft model foresees much of what it would say itself, and n-grams foresee quotations.
        likely = request_for(
            prompt, "", grammar="root ::= [a-zA-Z]+", n_predict=12, ignore_eos=True
        )
        answer = servers.stock.call("/completion", likely)["content"]
        answer += prompt[20:40] + prompt[100:112] + write(5) + prompt[60:75]
        timings = servers.complete(prompt, answer)["timings"]
        assert 0 < timings["draft_n_accepted"] < timings["draft_n"]
        for length in range(1, 9):
            assert servers.reused(prompt + answer + "#" * length, "a") >= len(prompt + answer) - 1


@pytest.mark.parametrize("name", ["gpt-oss", "gemma4", "lfm2"])
def test_windowed_and_hybrid_models_go_back_to_checkpoints(model, write, name):
    with running(model(name), *four_slots(True)) as servers:
        prompt = write(300)
        servers.complete(prompt, write(12))
        servers.complete(write(40), write(4))
        assert servers.reused(prompt[:-2] + "#" + write(20), write(16)) > 0
        assert {1, 3} <= set(layers(SERVING, servers.ours.plugin_lines()))
