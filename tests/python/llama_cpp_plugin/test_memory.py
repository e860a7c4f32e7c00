"""Each test has a process of its own, whose heap holds nothing from earlier ones."""

import numpy as np
import pytest

from llama_cpp_plugin.twins import SERVING, Twins, assert_only_serves
from llama_process import Context, Worker
from systems import linux_only
from tiny_gguf import words

pytestmark = linux_only

SLOTS = range(2)
LENGTH = 2048
FLOAT16_BYTES = len(SLOTS) * LENGTH * 8192


@pytest.fixture
def fresh():
    with Worker(plugin=True) as worker:
        yield worker


class Gauge:
    """A context in int4, and what it has added to the resident memory since its first batch."""

    def __init__(self, worker, path, unified):
        self.rng = np.random.default_rng(0)
        options = {"n_seq_max": len(SLOTS), "n_ctx": len(SLOTS) * 2 * LENGTH, "kv_unified": unified}
        self.context = Context(worker, path, FORMAT="int4", RECENT=0, **options)
        self.feed(0, 96)
        self.context.clear(True)
        self.start = worker.resident_bytes()

    def feed(self, seq, count):
        self.context.logits([(token, [seq]) for token in words(self.rng, count)], [count - 1])

    def refill(self, count):
        for seq in SLOTS:
            self.context.remove(seq)
        for seq in SLOTS:
            self.feed(seq, count)

    def share(self):
        """As a share of what full slots take in float16."""
        assert_only_serves(self.context.lines)
        return (self.context.worker.resident_bytes() - self.start) / FLOAT16_BYTES


@pytest.fixture
def gauge(fresh, model, unified):
    return Gauge(fresh, model("wide"), unified)


def test_a_process_is_smaller_than_stocks(fresh, model):
    def growth(worker):
        Context(worker, model("wide"), n_ctx=256).logits([(5, [0])])
        before = worker.resident_bytes()
        options = {"n_seq_max": len(SLOTS), "n_ctx": len(SLOTS) * LENGTH}
        context = Context(worker, model("wide"), FORMAT="int4", **options)
        for seq in SLOTS:
            context.logits([(token, [seq]) for token in words(np.random.default_rng(seq), LENGTH)])
        return worker.resident_bytes() - before

    with Worker(plugin=False) as stock:
        assert growth(fresh) < growth(stock) - 0.4 * FLOAT16_BYTES


def test_freed_slots_give_their_memory_back(gauge):
    gauge.refill(LENGTH)
    full = gauge.share()
    assert 0.25 < full < 0.5  # Each head has a fixed cost too, and the heap grows in steps.
    gauge.refill(LENGTH)
    assert gauge.share() < full + 0.15
    gauge.refill(8)
    assert gauge.share() < full - 0.15


def test_no_operation_leaves_float16_rows_behind(gauge, tmp_path):
    gauge.refill(LENGTH)
    full, context = gauge.share(), gauge.context

    def assert_small():
        for seq in SLOTS:
            gauge.feed(seq, 2)
        assert gauge.share() < full + 0.2

    context.remove(0, 4, 10)
    context.move(0, 10, -1, -6)
    assert_small()
    context.set_causal(False)
    gauge.feed(1, 8)
    context.set_causal(True)
    assert_small()
    context.remove(1)
    context.copy(0, 1)
    assert_small()
    for seq in SLOTS:  # Through a file, since a state in memory would count too.
        context.save_file(tmp_path / "state", seq)
        assert context.load_file(tmp_path / "state", seq)
    assert_small()


def test_turns_that_keep_few_of_their_tokens_take_no_more_than_a_fresh_text(gauge):
    """As code completion does."""
    gauge.feed(0, 768)
    fresh = gauge.share()
    gauge.context.clear(True)
    for turn in range(1, 97):
        gauge.feed(0, 208 if turn < 96 else 8)
        gauge.context.remove(0, 8 * turn)
    assert gauge.share() < 1.5 * fresh


def test_a_limit_on_address_space_lets_in_as_many_tokens_as_stocks_cache(fresh, model):
    context = Context(fresh, model("wide"), n_ctx=8192)
    fresh.call("limit_address_space", 16 << 20)
    for start in range(0, 8192, 512):
        context.logits([(token, [0]) for token in words(np.random.default_rng(start), 512)], [511])
    assert_only_serves(context.lines)


@pytest.mark.parametrize("threads", [1, 2])
def test_running_out_of_memory_fails_one_decode(fresh, context, model, threads):
    """Pages in `exact` take a little more than the tensors that they stand in for."""
    options = {"n_ctx": 768, "threads": threads}
    ours = Context(fresh, model("wide"), FORMAT="exact", **options)
    pair = Twins(context("wide", plugin=False, **options), ours)
    pair.feed(96)
    pair.feed(96)
    while pair.end() < 768:
        end, entries = pair.end(), pair.entries(32)
        fresh.call("limit_address_space", 256 << 10)
        status, logits = ours.decode(entries)
        fresh.call("limit_address_space")
        if status != 0:
            break
        pair.compare(pair.stock.logits(entries), logits)
    assert status != 0
    serving, failure = ours.lines
    assert SERVING.match(serving)
    assert failure.startswith("tightkv: this decode fails: ")
    assert "out of memory" in failure
    assert ours.end() == end
    ours.lines.remove(failure)
    pair.batch(entries)
    pair.remove(0, 700)
    pair.probe()
