"""In decoding, heads take turns to seal their pages."""

import numpy as np
import pytest

from reference import PAGE, contents, make_cache, qkv


def sealed_pages(seq, k):
    """Of each head. Only a sealed key differs from the one that was stored."""
    counts = []
    for head in range(k.shape[1]):
        keys = seq.read(0, head)[1]
        counts.append(np.any(keys != k[: len(keys), head], axis=1).sum() // PAGE)
    return np.array(counts)


@pytest.mark.parametrize(("heads", "most_at_once"), [(1, 1), (8, 1), (40, 2)])
def test_a_step_seals_few_pages_and_no_head_falls_behind(heads, most_at_once):
    q, k, v = qkv(170, heads, heads, dim=32, dtype=np.float16)
    seq = make_cache(kv_heads=heads, head_dim=32, format="int4", recent=0, sinks=0).sequence()
    before = np.zeros(heads)
    for length in range(1, 171):
        seq.attend(0, *(x[length - 1 : length] for x in (q, k, v)))
        now = sealed_pages(seq, k)
        assert (now - before).sum() <= most_at_once
        assert now.min() >= (length - PAGE // 2) // PAGE
        before = now
    assert before.tolist() == [2] * heads


def test_a_snapshot_or_a_longer_call_may_come_between_two_turns():
    q, k, v = qkv(100, 8, 8, dtype=np.float16)
    cache = make_cache(kv_heads=8, format="int4", recent=0, sinks=0)
    seq = cache.sequence()
    for t in range(66):
        seq.attend(0, q[t : t + 1], k[t : t + 1], v[t : t + 1])
    assert sealed_pages(seq, k).tolist() == [1] * 2 + [0] * 6

    loaded, appended = cache.from_bytes(seq.to_bytes()), seq.fork()
    appended.append(0, k[66:67], v[66:67])
    assert sealed_pages(appended, k).tolist() == [1] * 8
    for t in range(66, 100):
        step = q[t : t + 1], k[t : t + 1], v[t : t + 1]
        assert np.array_equal(seq.attend(0, *step), loaded.attend(0, *step))
    assert contents(seq, heads=8) == contents(loaded, heads=8)
