import numpy as np
import pytest

from llama_cpp_plugin.twins import EXACT, SERVING, divergence
from tiny_gguf import VOCABULARY


def test_a_batch_may_be_aborted_after_any_node(slots):
    slots.interleave({0: 150, 1: 30})
    counts = slots.decode_or_abort(slots.entries(20), 10**6)
    assert [status for status, _ in counts] == [0, 0]
    nodes = min(asked for _, asked in counts)
    assert nodes > 20
    for checks in range(nodes - 1):
        slots.abort(20, checks)
        slots.generate(1, 0, 1)
    slots.probe(0, 1)


@pytest.mark.parametrize("checks", [0, 12, 20, 30])
def test_an_aborted_batch_is_followed_by_a_save_and_a_shift(slots, checks):
    slots.feed(200)
    slots.remove(0, 170)
    slots.abort(60, checks)
    slots.restore(slots.save(0), 1)
    slots.shift(0, 4, 50)
    slots.probe(0, 1)


def test_the_very_first_batch_is_aborted(slots):
    slots.abort(60, 20)
    slots.feed(100)
    slots.probe(0)


@pytest.mark.parametrize("before", [0, 200])
def test_a_batch_whose_tokens_all_see_each_other(slots, before):
    """As an image's do."""
    slots.interleave({0: before, 1: 40})
    for count in 90, 2:
        slots.set_causal(False)
        slots.feed(count)
        slots.set_causal(True)
        slots.probe(0, 1)
    slots.remove(0, before + 30)
    slots.probe(0, 1)


def test_two_contexts_at_once_keep_their_own_caches_and_settings(twins):
    first, second = twins(), twins("qwen3", FORMAT="int8", tolerance=1e-3)
    for count in 200, 1, 1, 100:
        first.feed(count)
        second.feed(count)
    assert [SERVING.match(pair.ours.lines[0])[3] for pair in (first, second)] == ["exact", "int8"]
    first.clear(True)
    second.probe()
    first.feed(100)
    second.close()
    first.probe()


def test_a_key_that_overflows_spoils_only_its_own_sequence(twins, unified):
    pair = twins("overflowing", n_seq_max=2, kv_unified=unified)
    healthy = [(token, [0]) for token in range(10, 50)]
    for entries in [(5, [1]), (len(VOCABULARY) - 1, [1])], [(5, [1])]:
        expected, found = pair.logits(healthy + entries)
        assert divergence(expected[:40], found[:40]).max() < EXACT
        assert np.isnan(found[-1]).all()
    assert "not finite" in pair.ours.lines[-1]
    pair.remove(1, 1)
    expected, found = pair.logits([(token, [1]) for token, _ in healthy])
    assert divergence(expected, found).max() < EXACT
