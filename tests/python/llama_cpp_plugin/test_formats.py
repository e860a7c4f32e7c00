from itertools import pairwise

import numpy as np
import pytest

from llama_cpp_plugin.twins import EXACT, assert_only_serves, divergence
from tiny_gguf import words

# The most that the mean KL may be when every full page is encoded.
BOUNDS = {"int8": 1e-4, "int4": 0.02, "int3": 0.06, "int2": 0.2}


def batch(seed, count, seq=0):
    return [(token, [seq]) for token in words(np.random.default_rng(seed), count)]


def answers(context):
    context.logits(batch(0, 400))
    return np.concatenate([context.logits(batch(seed, n)) for seed, n in enumerate([1, 1, 60], 1)])


@pytest.fixture
def loss(context):
    """The mean KL of a setting from stock's float16 cache."""
    expected = answers(context(plugin=False))

    def measure(*, plugin=True, **options):
        measured = context(plugin=plugin, **options)
        actual = answers(measured)
        if plugin:
            assert_only_serves(measured.lines)
        return divergence(expected, actual).mean()

    return measure


def test_the_default_is_int8(context):
    default, int8 = context(plugin=True), context(plugin=True, FORMAT="int8", RECENT=128)
    assert np.array_equal(answers(default), answers(int8))
    assert default.lines == ["tightkv: serving 2 layers (0-1) of llama.cpp's cache in int8"]


def test_each_format_is_near_stock_and_fewer_bits_are_further(loss):
    losses = {format: loss(FORMAT=format, RECENT=0) for format in BOUNDS}
    assert all(losses[format] < bound for format, bound in BOUNDS.items()), losses
    assert all(2 * finer < coarser for finer, coarser in pairwise(losses.values())), losses


def test_int4_is_nearer_than_stocks_q4_0(loss):
    assert loss(FORMAT="int4") < loss(plugin=False, type_k="q4_0", type_v="q4_0")


def test_values_may_have_a_format_of_their_own(loss):
    mixed = loss(FORMAT="int8", VALUE_FORMAT="int4")
    assert 10 * loss(FORMAT="int8") < mixed < loss(FORMAT="int4")


def test_recent_tokens_are_exact(loss):
    losses = [loss(FORMAT="int2", RECENT=recent) for recent in (512, 256, 0)]
    assert losses[0] < EXACT < losses[1] < losses[2]


def test_a_copy_answers_as_its_original(context, unified):
    ours = context(plugin=True, FORMAT="int4", n_seq_max=2, kv_unified=unified)
    ours.logits(batch(0, 400))
    ours.copy(0, 1)
    assert np.array_equal(ours.logits(batch(1, 20, 1)), ours.logits(batch(1, 20, 0)))
    assert_only_serves(ours.lines)


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_shifts_encode_nothing_again(twins, format):
    pair = twins(FORMAT=format, RECENT=0, tolerance=10 * BOUNDS[format])
    pair.feed(600)
    fresh = np.mean(pair.divergences[-100:])
    for _ in range(12):
        pair.shift(0, 4, 14)
        pair.generate(3)
    pair.feed(100)
    assert np.mean(pair.divergences[-100:]) < 2 * fresh


@pytest.mark.parametrize(
    ("format", "value_format", "skips"),
    [("int4", "", 1), ("int3", "int2", 1), ("int8", "", 0), ("int8", "int4", 0)],
)
def test_values_are_skipped_at_four_bits_and_below(context, format, value_format, skips):
    def logits(switch):
        options = {"FORMAT": format, "VALUE_FORMAT": value_format, "SKIP_VALUES": switch}
        return answers(context(plugin=True, RECENT=0, **options))

    default = logits("")
    assert np.array_equal(default, logits(skips))
    assert not np.array_equal(default, logits(1 - skips))
