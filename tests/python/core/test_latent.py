"""A latent layer is checked against plain attention whose keys include the values."""

import numpy as np
import pytest

import tightkv
from reference import (
    FORMATS,
    POLICIES,
    USUAL_ERROR,
    attend_in_chunks,
    attend_lanes,
    attention,
    error,
    inv_freq,
    make_cache,
    normal,
    rotate,
)


def latent_cache(rotary=32, rank=128, **options):
    return make_cache(head_dim=rotary, value_dim=rank, latent=True, **options)


def tokens(count, heads=5, rotary=32, rank=128, kv_heads=1):
    shapes = [(heads, rotary + rank), (kv_heads, rotary), (kv_heads, rank)]
    return [normal([7, i], count, *shape) for i, shape in enumerate(shapes)]


def over_what_is_held(seq, q, kv_heads=1, **options):
    held = [seq.read(0, head) for head in range(kv_heads)]
    lanes = [(at, np.concatenate([k, v], -1), v) for at, k, v in held]
    return attend_lanes(q, lanes, seq.length(), **options)[0]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("queries", [1, 3, 16, 40])
@pytest.mark.parametrize(("rotary", "rank", "kv_heads"), [(64, 512, 1), (10, 72, 2)])
def test_attention_reads_the_latent_as_keys_too(isa, format, queries, rotary, rank, kv_heads):
    q, k, v = tokens(300, 6, rotary, rank, kv_heads)
    seq = latent_cache(rotary, rank, kv_heads=kv_heads, format=format, recent=20).sequence()
    seq.append(0, k, v)
    for options in {}, {"softcap": 2.0, "scale": 0.1}:
        found = seq.attend(0, q[-queries:], **options)
        expected = over_what_is_held(seq, q[-queries:], kv_heads, **options)
        assert error(found, expected) < (1e-4 if format == "exact" else 0.03)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_latent_is_as_near_as_a_value_and_ropes_channels_keep_eight_bits(format, dtype):
    q, k, v = tokens(400)
    seq = latent_cache(format=format, dtype=dtype, recent=0).sequence()
    found = attend_in_chunks(seq, q, k, v, [200, 1, 130, 69])
    bound = max(USUAL_ERROR[format], 0.005)
    assert error(found, attention(q, np.concatenate([k, v], -1), v)) < bound
    _, keys, values = seq.read(0, 0)
    assert error(keys, k[:, 0]) < USUAL_ERROR["int8"]
    assert error(values, v[:, 0]) < bound


def test_the_latent_takes_the_finer_format():
    _, k, v = tokens(200)
    held = []
    for formats in ("int8", "int4"), ("int4", "int8"), ("int8", "int8"):
        seq = latent_cache(format=formats[0], value_format=formats[1], recent=0).sequence()
        seq.append(0, k, v)
        held.append(seq.read(0, 0)[2])
    assert np.array_equal(held[0], held[2])
    assert np.array_equal(held[1], held[2])


def test_the_latent_is_stored_once():
    cache = latent_cache(64, 512, format="int4", policy="keydiff")
    seq = cache.sequence()
    seq.append(0, *tokens(8192, 1, 64, 512)[1:])
    assert cache.stats().bytes < 0.32 * 8192 * 576 * 2


@pytest.mark.parametrize("pieces", [1, 20])
def test_closing_gaps_turns_only_ropes_channels_and_rounds_nothing(isa, pieces):
    frequencies = inv_freq(32)
    q, k, v = tokens(400)
    seq = latent_cache(format="int4", recent=0, rope=tightkv.Rope(frequencies)).sequence()
    seq.append(0, k, v)
    _, keys, values = seq.read(0, 0)
    kept = np.arange(400)
    for gap in range(pieces):
        seq.remove(70 + 3 * gap, 72 + 3 * gap, close_gap=True)
        kept = np.delete(kept, [70 + 3 * gap, 71 + 3 * gap])
    at, moved, same = seq.read(0, 0)
    assert np.array_equal(same, values[kept])
    assert error(moved, rotate(keys[kept, None], at - kept, frequencies)[:, 0]) < 1e-3
    for count in 1, 16:
        assert error(seq.attend(0, q[-count:]), over_what_is_held(seq, q[-count:])) < 0.03


@pytest.mark.parametrize("name", POLICIES)
def test_policies_see_whole_keys(name):
    """So they keep what they would if the latent were stored twice."""
    q, k, v = tokens(300, rotary=16, rank=40)
    options = {"format": "exact", "dtype": "float32", "recent": 8, "value_dim": 40}
    options |= {"rope": tightkv.Rope(inv_freq(16)), "policy": tightkv.Policy(name, summaries=8)}
    once = make_cache(head_dim=16, latent=True, **options).sequence()
    twice = make_cache(head_dim=56, **options).sequence()
    outputs = []
    for seq, keys in (once, k), (twice, np.concatenate([k, v], -1)):
        attend_in_chunks(seq, q, keys, v, [200, 50])
        seq.rollback(10)
        seq.evict(0.6)
        seq.evict(0.6)
        outputs.append(seq.attend(0, q[240:], keys[240:], v[240:]))
    assert np.array_equal(once.read(0, 0)[0], twice.read(0, 0)[0])
    assert error(*outputs) < 1e-3


def test_packed_pages_and_snapshots_go_on_alike(isa):
    q, k, v = tokens(900)
    cache = latent_cache(format="int4", recent=8, policy="h2o")
    seq = cache.sequence()
    attend_in_chunks(seq, q, k, v, [450, 450])
    seq.evict(0.3)
    for count in 1, 8:
        found = seq.attend(0, q[-count:])
        assert error(found, over_what_is_held(seq, q[-count:])) < 0.03
        assert np.array_equal(found, cache.from_bytes(seq.to_bytes()).attend(0, q[-count:]))
    with pytest.raises(tightkv.SnapshotError, match="latent"):
        make_cache(head_dim=32, value_dim=128, format="int4", recent=8, policy="h2o").from_bytes(
            seq.to_bytes()
        )


def test_a_function_gets_whole_queries():
    def by_the_last_query(layer):
        return [np.concatenate([layer.keys[0], layer.values[0]], -1) @ layer.queries[0][-1, 0]]

    q, k, v = tokens(100)
    seq = latent_cache(policy=by_the_last_query, format="exact", recent=0).sequence()
    seq.attend(0, q, k, v)
    expected = np.concatenate([k, v], -1)[:, 0] @ q[-1, 0] / 160**0.5
    assert error(seq.scores(0, 0)[4:], expected[4:]) < 0.01


def test_shapes_that_do_not_fit_are_refused():
    q, k, v = tokens(3)
    with pytest.raises(ValueError, match=r"head_dim \+ value_dim"):
        latent_cache().sequence().attend(0, q[..., :32], k, v)
    with pytest.raises(ValueError, match=r"1088 channels.*beside the latent"):
        latent_cache(576, 512)
