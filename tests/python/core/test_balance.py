"""A model computes the same whether a channel's scale sits in its keys or in its queries."""

import numpy as np
import pytest

import tightkv
from reference import (
    QUANTIZED,
    attend_in_chunks,
    attention,
    contents,
    error,
    expected_step,
    inv_freq,
    make_cache,
    qkv,
)
from snapshot_files import decode, take_apart

pytestmark = pytest.mark.usefixtures("isa")


def skewed(q, k, v, seed=0):
    """Each RoPE pair of the keys times 1/30 to 30, and that of the queries divided by the same."""
    factors = np.tile(30 ** np.random.default_rng(seed).uniform(-1, 1, k.shape[2] // 2), 2)
    return (q / factors).astype(q.dtype), (k * factors).astype(k.dtype), v


def balanced_pages(seq):
    return int(take_apart(seq.to_bytes())[1]["pages"]["balanced"].sum())


@pytest.mark.parametrize("format", QUANTIZED)
@pytest.mark.parametrize("dim", [64, 80])
@pytest.mark.parametrize("chunks", [[600], [1] * 200 + [100] * 4], ids=["whole", "chunked"])
@pytest.mark.parametrize("has_rope", [False, True])
def test_where_a_scale_sits_costs_nothing(format, dim, chunks, has_rope):
    plain = qkv(640, heads=2, dim=dim)
    errors = []
    for q, k, v in (plain, skewed(*plain)):
        rope = tightkv.Rope(inv_freq(dim)) if has_rope else None
        seq = make_cache(head_dim=dim, format=format, dtype="float32", rope=rope).sequence()
        out = attend_in_chunks(seq, q, k, v, [*chunks, 40])
        errors.append(error(out[600:], attention(q[600:], k, v)))
    assert errors[1] <= 1.15 * errors[0]


@pytest.mark.parametrize("format", QUANTIZED)
def test_without_queries_the_keys_alone_tell_their_scales(format):
    plain = qkv(600)
    errors = []
    for q, k, v in (plain, skewed(*plain)):
        seq = make_cache(format=format, dtype="float32").sequence()
        seq.append(0, k, v)
        errors.append(error(seq.attend(0, q[-40:]), attention(q[-40:], k, v)))
    assert errors[1] <= 1.3 * errors[0]


def test_channels_that_are_alike_take_no_bytes_for_a_balance():
    seq = make_cache(format="int4").sequence()
    seq.attend(0, *qkv(600))
    assert balanced_pages(seq) == 0


def test_what_is_appended_does_not_depend_on_the_calls():
    _, k, v = skewed(*qkv(500))
    results = []
    for step in (500, 1, 37):
        seq = make_cache(format="int4").sequence()
        for start in range(0, 500, step):
            seq.append(0, k[start : start + step], v[start : start + step])
        results.append(contents(seq))
    assert results[0] == results[1] == results[2]
    assert balanced_pages(seq) == 5


@pytest.mark.parametrize("format", QUANTIZED)
def test_pages_of_several_balances_are_attended_packed_moved_and_saved(format):
    cache = make_cache(format=format, dtype="float32", recent=0, rope=tightkv.Rope(inv_freq(64)))
    seq = cache.sequence()
    for seed in range(3):
        seq.attend(0, *skewed(*qkv(700, seed=seed), seed))
    positions, keys, _ = seq.read(0, 0)
    seq.retain(0, 0, positions[::3])
    assert np.array_equal(seq.read(0, 0)[1], keys[::3])
    seq.remove(100, 900, close_gap=True)
    for decoded, read in zip(decode(seq.to_bytes())[0], seq.read(0, 0), strict=True):
        assert error(decoded, read) < 1e-4
    q, k, v = qkv(30, seed=3)
    expected, _ = expected_step(seq, 0, q / 10, k, v)
    assert error(cache.from_bytes(seq.to_bytes()).attend(0, q / 10, k, v), expected) < 0.03


def test_a_hit_in_a_prefix_store_goes_on_with_the_balance_of_its_pages():
    cache = make_cache(format="int4", dtype="float32")
    store, seq = tightkv.PrefixStore(cache), cache.sequence()
    q, k, v = skewed(*qkv(1040))
    seq.attend(0, q[:516], k[:516], v[:516])
    store.put(range(516), seq)
    hit = store.get(range(1040))
    assert hit.length() == 516
    errors = [
        error(attend_in_chunks(x, q[516:], k[516:], v[516:], [484, 40]), attention(q[516:], k, v))
        for x in (seq, hit)
    ]
    assert errors[1] <= 1.1 * errors[0]
