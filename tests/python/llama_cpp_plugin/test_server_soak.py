"""Mixed requests from four clients at once. TIGHTKV_SERVER_REQUESTS says how many."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from llama_cpp_plugin.server import (
    assert_alike,
    four_slots,
    needs_server,
    request_for,
    running,
    text,
)
from llama_cpp_plugin.twins import assert_only_serves

pytestmark = needs_server

REQUESTS = int(os.environ.get("TIGHTKV_SERVER_REQUESTS", 60))
ROUND = 12
WARM_UP = 3  # Rounds, in which the slots and the prompt cache fill.
SLOT = 512


def mixed_requests(rng, may_shift):
    """Endless. No answer depends on which slot gives it, nor on what ran before."""
    histories = [text(rng, 150) for _ in range(6)]
    while True:
        which = rng.integers(len(histories))
        history, answer = histories[which], text(rng, rng.integers(2, 20))
        kind = rng.choice(["continue", "continue", "edit", "branch", "new", "cancel", "shift"])
        if kind == "shift" and may_shift:  # What has been shifted is never asked for again.
            yield request_for(text(rng, SLOT - 8), text(rng, 16), n_keep=8)
            continue
        if kind == "cancel":
            yield request_for(history, text(rng, 60), stream=True)
            continue
        if kind == "edit" or len(history) > 350:
            history = history[: rng.integers(len(history))]
        elif kind == "branch":
            history = histories[rng.integers(len(histories))][:300]
        elif kind == "new":
            history = text(rng, 100)
        prompt = history + text(rng, rng.integers(1, 70))
        histories[which] = prompt + answer
        yield request_for(prompt, answer)


def serve(server, requests):
    def send(request):
        if request.get("stream"):
            return server.hang_up(request, 2)
        return server.call("/completion", request)

    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(send, requests))
    server.wait_until(server.idle)
    return [reply for reply in replies if reply]


def test_answers_stay_stocks_and_memory_stays_level(model, unified):
    requests = mixed_requests(np.random.default_rng(int(unified)), may_shift=not unified)
    options = *four_slots(unified), "--context-shift", "--cache-ram", 1
    resident = []
    with running(model("llama"), *options) as servers:
        for _ in range(max(REQUESTS // ROUND, WARM_UP + 1)):
            batch = [next(requests) for _ in range(ROUND)]
            for replies in zip(*(serve(server, batch) for server in servers), strict=True):
                assert_alike(*replies)
            resident.append([server.resident_bytes() for server in servers])
        assert_only_serves(servers.ours.plugin_lines())
    # The server's own heap wanders too, so the plugin answers only for the difference.
    extra = [ours - stock for stock, ours in resident]
    half = max(len(extra) // 2, WARM_UP)
    assert max(extra[half:]) < max(extra[:half]) + (4 << 20), extra
