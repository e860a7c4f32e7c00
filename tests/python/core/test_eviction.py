import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tightkv
from reference import (
    FORMATS,
    POLICIES,
    QUERY_POLICIES,
    assert_sees,
    contents,
    error,
    expected_step,
    inv_freq,
    make_cache,
    normal,
    probe,
    qkv,
    rotate,
)

ROPE = tightkv.Rope(inv_freq(64))


def held(seq, layer=0, head=0):
    return seq.read(layer, head)[0].tolist()


def filled(tokens, layers=1, kv_heads=1, **options):
    cache = make_cache(layers=layers, kv_heads=kv_heads, **options)
    seq = cache.sequence()
    for layer in range(layers):
        seq.attend(layer, *qkv(tokens, kv_heads, kv_heads, seed=layer))
    return cache, seq


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("share", ["head", "layer", "model", "pyramid"])
def test_a_short_context_keeps_a_token_in_every_head(policy, share, sealing):
    for tokens, keep in [(1, 0.5), (1, 0.1), (2, 0.5), (2, 0.1)]:
        _, seq = filled(tokens, 2, 2, policy=policy, rope=ROPE, **sealing)
        seq.evict(keep, share=share)
        assert all(held(seq, layer, head) for layer in range(2) for head in range(2))
        assert np.isfinite(seq.attend(0, *qkv(1, 2, 2))).all()


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("format", ["exact", "int8"])
def test_heads_really_lose_their_tokens(format, sealing):
    cache = make_cache(kv_heads=2, head_dim=1024, format=format, **sealing)
    seq = cache.sequence()
    q, k, v = probe(0, 1024, 1024, 2, np.float16)
    seq.append(0, k, v)
    before = cache.stats().bytes
    seq.retain(0, 0, range(256))
    seq.retain(0, 1, range(256, 1024))
    out = seq.attend(0, q[:1])[0]
    assert_sees(out[0], range(256), format)
    assert_sees(out[1], range(256, 1024), format)
    assert cache.stats().bytes < 0.6 * before


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(("keys", "values"), [(f, f) for f in FORMATS] + [("exact", "int3")])
def test_survivors_move_without_being_encoded_again(keys, values):
    cache, seq = filled(1500, format=keys, value_format=values)
    original, fork, before = seq.read(0, 0), seq.fork(), cache.stats().bytes
    for step in (2, 2):
        seq.retain(0, 0, held(seq)[::step])
    for kept, whole in zip(seq.read(0, 0), original, strict=True):
        assert np.array_equal(kept, whole[::4])
    assert all(map(np.array_equal, fork.read(0, 0), original))
    fork.close()
    assert cache.stats().bytes < 0.45 * before


@pytest.mark.usefixtures("isa")
@given(
    format=st.sampled_from(FORMATS),
    value_format=st.sampled_from(FORMATS),
    recent=st.sampled_from([0, 40]),
    steps=st.lists(
        st.tuples(
            st.sampled_from([1, 30, 700]), st.sampled_from([0.03, 0.3, 0.98]), st.integers(0, 20)
        ),
        min_size=2,
        max_size=4,
    ),
)
def test_attention_is_right_over_any_thinned_lanes(format, value_format, recent, steps):
    cache = make_cache(kv_heads=2, format=format, value_format=value_format, recent=recent)
    seq = cache.sequence()
    rng = np.random.default_rng(0)
    for seed, (tokens, fraction, back) in enumerate([*steps, (3, 1, 0)]):
        q, k, v = qkv(tokens, 2, 2, seed=seed)
        inputs = q, k + normal(seed, 64), v + normal(seed + 9, 64)
        expected, _ = expected_step(seq, 0, *inputs)
        assert error(seq.attend(0, *inputs), expected) < 0.02
        for head in range(2):
            positions, keys, _ = seq.read(0, head)
            chosen = np.sort(
                rng.permutation(len(positions))[: math.ceil(fraction * len(positions))]
            )
            seq.retain(0, head, positions[chosen])
            assert held(seq, 0, head) == positions[chosen].tolist()
            assert error(seq.read(0, head)[1], keys[chosen]) < 0.45
        seq.rollback(min(back, seq.length()))
    seq.close()
    assert cache.stats().reserved_bytes == 0


@pytest.mark.usefixtures("isa")
def test_a_survivor_is_encoded_at_most_twice(sealing):
    cache = make_cache(format="int4", **sealing)
    seq = cache.sequence()
    _, k, v = qkv(200 * 64)
    favourites = np.arange(10, 2000, 50)
    seq.protect(favourites)
    versions = set()
    for start in range(0, len(k), 64):
        seq.append(0, k[start : start + 64], v[start : start + 64])
        seq.evict(min(1, 400 / len(held(seq))))
        positions, keys, values = seq.read(0, 0)
        if start > 300:
            versions.add(keys[positions == 10].tobytes())
    assert len(versions) == 2
    for read, given_tokens in [(keys, k), (values, v)]:
        assert error(read[np.isin(positions, favourites)], given_tokens[favourites, 0]) < 2 * 0.1


@pytest.mark.parametrize(("keep", "expected"), [(0.07, 7), (0.1, 10), (0.101, 11), (1, 100)])
def test_the_count_rounds_up_and_ties_keep_the_newer(keep, expected):
    _, seq = filled(100, sinks=0, recent=0)
    seq.evict(keep, scores=np.zeros((1, 1, 100)))
    assert held(seq) == list(range(100 - expected, 100))


def test_sinks_recent_and_protected_tokens_count_and_stay():
    _, seq = filled(200, sinks=2, recent=10)
    seq.protect([50, 51])
    fork = seq.fork()
    fork.evict(0.1, scores=-abs(np.arange(200.0) - 100.2)[None, None])
    assert held(fork) == [0, 1, 50, 51, *range(98, 104), *range(190, 200)]
    seq.evict(0.01)
    assert held(seq) == [0, 1, 50, 51, *range(190, 200)]


@pytest.mark.parametrize(
    ("share", "expected"),
    [("head", [50, 50, 50, 50]), ("layer", [10, 90, 10, 90]), ("model", [1, 1, 98, 100])],
)
def test_share_says_who_competes(share, expected):
    _, seq = filled(100, 2, 2, sinks=0, recent=0)
    seq.evict(0.5, share=share, scores=np.arange(400.0).reshape(2, 2, 100))
    assert [len(held(seq, layer, head)) for layer in range(2) for head in range(2)] == expected


@pytest.mark.parametrize(
    ("tokens", "expected"), [(1000, [936, 645, 355, 64]), (4096, [3994, 2697, 1399, 102])]
)
def test_a_pyramid_gives_earlier_layers_more(tokens, expected):
    _, seq = filled(tokens, 4, sinks=0, recent=0)
    seq.evict(0.5, share="pyramid")
    assert [len(held(seq, layer)) for layer in range(4)] == expected


def test_layers_with_a_window_are_left_alone():
    _, seq = filled(600, 2, window=[400, None], policy="echo", rope=[None, ROPE])
    seq.evict(0.5)
    seq.evict(0.5, scores=[None, [np.ones(300)]])
    assert (len(held(seq, 0)), len(held(seq, 1))) == (400, 150)


def test_evicted_tokens_stay_evicted_after_a_rollback():
    _, seq = filled(300, sinks=0, recent=0)
    seq.retain(0, 0, [5, 250, 290])
    seq.truncate(280)
    seq.append(0, *qkv(2)[1:])
    assert held(seq) == [5, 250, 280, 281]


@pytest.mark.parametrize("policy", [None, *POLICIES, tightkv.Policy("knorm", share="pyramid")])
def test_a_budget_bounds_tokens_and_bytes(policy):
    budget = 256
    cache = make_cache(
        layers=2, kv_heads=2, format="int4", budget=budget, policy=policy, rope=ROPE, recent=32
    )
    seq = cache.sequence()
    sizes = []
    for seed, tokens in enumerate([700, *[1] * 150, *[100] * 60]):
        for layer in range(2):
            seq.attend(layer, *qkv(tokens, 4, 2, seed=2 * seed + layer))
        mean = np.mean([len(held(seq, layer, head)) for layer in range(2) for head in range(2)])
        assert budget - 1 <= mean + (32 if policy is None else 0) <= budget + 64  # Summaries.
        sizes.append(cache.stats().bytes)
    assert max(sizes[-20:]) <= 1.15 * max(sizes[:-40])


def test_truncating_to_one_length_applies_the_budget():
    seq = make_cache(layers=2, budget=200).sequence()
    for layer, tokens in enumerate([900, 800]):
        seq.append(layer, *qkv(tokens)[1:])
    seq.truncate(800)
    assert len(held(seq)) == 200
    with pytest.raises(ValueError, match="100 protected positions"):
        seq.protect(range(100))


@pytest.mark.parametrize("policy", QUERY_POLICIES)
def test_a_policy_without_its_queries_evicts_nothing(policy):
    cache = make_cache(policy=policy, rope=ROPE, budget=300)
    seq = cache.sequence()
    _, k, v = qkv(300)
    seq.append(0, k, v)
    before = contents(seq), cache.stats().bytes
    for call in (lambda: seq.evict(0.5), lambda: seq.append(0, k, v)):
        with pytest.raises(ValueError, match=f"{policy}.*queries.*attend instead of append"):
            call()
        assert (contents(seq), cache.stats().bytes) == before


@pytest.mark.parametrize("policy", ["snapkv", "tova"])
@pytest.mark.parametrize("calls", [[64], [5]])
def test_queries_that_were_rolled_back_count_for_nothing(policy, calls):
    kept = []
    for drafted in (calls, []):
        _, seq = filled(500, policy=policy, format="exact", recent=0)
        for tokens in drafted:
            seq.attend(0, *qkv(tokens, seed=1))
        seq.truncate(500)
        seq.evict(0.25)
        kept.append(held(seq))
    assert kept[0] == kept[1]


@pytest.mark.parametrize("policy", ["snapkv", "tova"])
def test_after_a_rollback_past_every_query_remembered_eviction_is_refused(policy):
    _, seq = filled(500, policy=policy)
    seq.truncate(300)
    with pytest.raises(ValueError, match="attend again after a long rollback"):
        seq.evict(0.5)


def test_snapkv_keeps_a_number_whole_from_a_look_at_its_first_digit():
    q, k, v = qkv(1000)
    q[-64:] += 2 * k[500]
    seq = make_cache(policy="snapkv", recent=0).sequence()
    seq.attend(0, q, k, v)
    seq.evict(0.09)
    assert set(range(500, 508)) <= set(held(seq))


@pytest.mark.usefixtures("isa")
def test_survivors_of_a_drifting_constant_have_at_most_twice_their_error():
    tokens = 32_768
    _, k, v = qkv(tokens, dim=128)
    constant = np.zeros_like(k)
    constant[..., 45] = 900
    keys = k + rotate(constant, range(tokens), inv_freq(128, 1e6))
    seq = make_cache(head_dim=128, format="int4", dtype="float32").sequence()
    seq.append(0, keys, v)
    before = seq.read(0, 0)[1] - keys[:, 0]
    seq.evict(0.05, scores=normal(3, 1, 1, tokens))
    positions, after, _ = seq.read(0, 0)
    assert np.linalg.norm(after - keys[positions, 0]) <= 2 * np.linalg.norm(before[positions])


@given(
    format=st.sampled_from(FORMATS),
    summaries=st.sampled_from([0, 32]),
    keeps=st.lists(st.sampled_from([0.999, 0.97, 0.9, 0.7, 0.2]), min_size=1, max_size=4),
    gaps=st.sampled_from([0, 1, 30]),
)
def test_eviction_never_takes_more_bytes_and_works_in_a_full_cache(format, summaries, keeps, gaps):
    options = {"format": format, "rope": ROPE}
    options["policy"] = tightkv.Policy("keydiff", summaries=summaries)
    cache, seq = filled(1500, **options)
    for gap in range(gaps):
        seq.remove(40 * gap + 10, 40 * gap + 13, close_gap=True)
    cache = make_cache(max_bytes=cache.stats().bytes, **options)
    seq = cache.from_bytes(seq.to_bytes())
    for keep in keeps:
        before = cache.stats().bytes
        seq.evict(keep)
        assert cache.stats().bytes <= before
