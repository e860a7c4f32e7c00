"""Attention both ways, within chunks and over another layer's pages, and reading a range."""

import numpy as np
import pytest

from reference import assert_sees, attention, contents, error, make_cache, probe, qkv


def test_the_calls_own_tokens_see_each_other_past_the_window(isa: str) -> None:
    seq = make_cache(window=5, sinks=1).sequence()
    seq.attend(0, *probe(0, 20))
    out = seq.attend(0, *probe(20, 30), causal=False)
    for token, row in enumerate(out[:, 0], 20):
        assert_sees(row, [0, *range(min(token - 4, 20), 30)])


@pytest.mark.parametrize("window", [None, 16])
@pytest.mark.parametrize("causal", [True, False])
def test_a_query_sees_only_its_chunk(isa: str, window: int | None, causal: bool) -> None:
    seq = make_cache(window=window, sinks=4, recent=0).sequence()
    for start, stop in [(0, 10), (10, 150), (150, 151)]:
        out = seq.attend(0, *probe(start, stop), chunk=16, causal=causal)
        for token, row in enumerate(out[:, 0], start):
            first = token // 16 * 16
            assert_sees(row, range(first, token + 1 if causal else min(first + 16, stop)))


def test_a_batch_takes_the_same_keywords() -> None:
    cache = make_cache()
    q, k, v = qkv(50)
    keywords = {"causal": False, "chunk": 16, "threads": 1}
    together = cache.attend(0, [cache.sequence(), cache.sequence()], q, k, v, [20, 30], **keywords)
    alone = cache.sequence().attend(0, q[20:], k[20:], v[20:], **keywords)
    assert np.array_equal(together[20:], alone)


@pytest.mark.parametrize("window", [None, 40])
def test_a_layer_attends_to_anothers_pages(window: int | None) -> None:
    cache = make_cache(format="exact", dtype="float32", window=window)
    seq = cache.sequence()
    q, k, v = qkv(300)
    sharer = qkv(300, heads=3, seed=1)[0]
    for stop in range(60, 301, 60):
        step = slice(stop - 60, stop)
        seq.attend(0, q[step], k[step], v[step])
        before = contents(seq), cache.stats().bytes
        expected = attention(sharer[step], k[:stop], v[:stop], window=window)
        assert error(seq.attend(0, sharer[step]), expected) < 1e-5
        assert (contents(seq), cache.stats().bytes) == before


def test_a_long_step_is_shared_past_a_window_through_a_fork() -> None:
    seq = make_cache(format="exact", dtype="float32", window=40).sequence()
    q, k, v = qkv(400)
    sharer = qkv(300, seed=1)[0]
    seq.append(0, k[:100], v[:100])
    before = seq.fork()
    seq.attend(0, q[100:], k[100:], v[100:])
    with pytest.raises(ValueError, match="has freed tokens"):
        seq.attend(0, sharer)
    out = before.fork().attend(0, sharer, k[100:], v[100:])
    assert error(out, attention(sharer, k, v, window=40)) < 1e-5


def test_a_range_is_read_into_the_callers_arrays() -> None:
    seq = make_cache(kv_heads=2, value_dim=32, format="int4").sequence()
    seq.append(0, *qkv(300, kv_heads=2, value_dim=32)[1:])
    k = np.zeros((2, 200, 64), np.float32).transpose(1, 0, 2)
    v = np.zeros((200, 2, 32), np.float16)
    seq.read_range(0, 50, k)
    seq.read_range(0, 50, v=v)
    _, keys, values = seq.read(0, 1)
    assert np.array_equal(k[:, 1], keys[50:250])
    assert np.array_equal(v[:, 1], values[50:250].astype(np.float16))

    with pytest.raises(ValueError, match="200 tokens from position 101"):
        seq.read_range(0, 101, k)
    with pytest.raises(ValueError, match="both left out"):
        seq.read_range(0, 0)


@pytest.mark.parametrize("keyword", ["chunk", "threads"])
def test_a_count_below_one_is_refused(keyword: str) -> None:
    seq = make_cache().sequence()
    with pytest.raises(ValueError, match=f"{keyword} is 0; use a value from 1"):
        seq.attend(0, *qkv(3), **{keyword: 0})
    assert seq.length() == 0
