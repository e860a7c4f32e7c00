"""Tokens that stand for the evicted ones."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tightkv
from reference import FORMATS, POLICIES, error, inv_freq, make_cache, normal, qkv, softmax
from snapshot_files import decode_summaries

ROPE = tightkv.Rope(inv_freq(64))


def summarizing(policy="keydiff", summaries=16, **options):
    policy = tightkv.Policy(policy, summaries=summaries)
    return make_cache(**{"policy": policy, "rope": ROPE, "recent": 16} | options)


def evicted(cache, tokens=800, keep=0.25):
    seq = cache.sequence()
    seq.attend(0, *qkv(tokens, heads=2))
    seq.evict(keep)
    return seq


def summary_positions(seq):
    return decode_summaries(seq.to_bytes())[0][0].tolist()


def expected_output(seq, q, k, v, softcap=None):
    """For one token and one KV head: the tokens held, the summaries, and the token itself."""
    _, keys, values = seq.read(0, 0)
    _, summary_keys, summary_values, offsets = decode_summaries(seq.to_bytes())[0]
    logits = q[0].astype(np.float64) @ np.concatenate([summary_keys, keys, k[0]]).T / 8
    logits = softcap * np.tanh(logits / softcap) if softcap else logits
    logits[:, : len(offsets)] += offsets
    return softmax(logits) @ np.concatenate([summary_values, values, v[0]])


@pytest.mark.usefixtures("isa")
@given(
    format=st.sampled_from(FORMATS),
    summaries=st.sampled_from([1, 16, 70]),
    softcap=st.sampled_from([None, 3.0]),
    rounds=st.integers(1, 3),
)
def test_attention_takes_in_each_summary_with_its_offset(format, summaries, softcap, rounds):
    seq = summarizing("h2o", summaries, format=format, dtype="float32").sequence()
    for seed in range(rounds):
        seq.attend(0, *qkv(700, heads=4, seed=seed), softcap=softcap)
        seq.evict(0.45)
    assert 0.8 * summaries <= len(summary_positions(seq)) <= summaries
    step = qkv(1, heads=4, seed=9)
    expected = expected_output(seq, *step, softcap)
    bound = 1e-5 if format == "exact" else 0.03
    assert error(seq.attend(0, *step, softcap=softcap)[0], expected) < bound


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("policy", POLICIES)
def test_a_head_that_spreads_its_attention_keeps_its_sum(policy):
    q, k, v = qkv(1001, heads=2)
    q, v = q / 4, v + np.linspace(-2, 2, 1001, dtype=np.float32)[:, None, None] * normal(5, 64)
    outputs = []
    for summaries, keep in [(0, 1), (0, 0.15), (16, 0.15)]:
        seq = summarizing(policy, summaries).sequence()
        seq.attend(0, q[:1000], k[:1000], v[:1000])
        seq.evict(keep)
        outputs.append(seq.attend(0, q[1000:], k[1000:], v[1000:], return_lse=True))
    (full, full_lse), (bare, bare_lse), (out, lse) = outputs
    assert np.abs(bare_lse - full_lse).min() > 1.5
    assert np.abs(lse - full_lse).max() < 0.1
    assert np.linalg.norm(out - full) < 0.5 * np.linalg.norm(bare - full)


@pytest.mark.parametrize("policy", POLICIES)
def test_they_count_as_kept_and_are_not_read(policy):
    seq = evicted(summarizing(policy))
    held, summaries = seq.read(0, 0)[0], summary_positions(seq)
    assert (len(held), len(summaries), len(seq.scores(0, 0))) == (184, 16, 184)
    assert not set(summaries) & set(held)


def test_a_cache_makes_none_unless_it_is_asked_to():
    seq = evicted(make_cache(policy="keydiff", recent=16))
    assert (len(seq.read(0, 0)[0]), summary_positions(seq)) == (200, [])


def test_given_scores_leave_them_too():
    seq = summarizing().sequence()
    seq.append(0, *qkv(400)[1:])
    seq.evict(0.25, scores=np.arange(400.0)[None, None])
    assert seq.read(0, 0)[0].tolist() == [0, 1, 2, 3, *range(320, 400)]
    assert len(summary_positions(seq)) == 16


@pytest.mark.parametrize("policy", ["far_echo", "streaming"])
def test_under_a_budget_they_merge_and_stand_for_all_that_went(policy):
    cache = summarizing(policy, budget=128, format="int4")
    seq, sizes = cache.sequence(), []
    for seed in range(200):
        q, k, v = qkv(100, heads=2, seed=seed)
        _, lse = seq.attend(0, q / 100, k, v, return_lse=True)
        sizes.append(cache.stats().bytes)
        assert len(seq.read(0, 0)[0]) + len(summary_positions(seq)) <= 128 + 64
    assert np.exp(lse[-1]) == pytest.approx(20_000, rel=0.03)
    assert max(sizes[100:]) <= 1.1 * max(sizes[:100])


def test_forks_share_them_and_snapshots_hold_them():
    cache = summarizing("far_echo", format="int4")
    seq = evicted(cache)
    before, snapshot = cache.stats().bytes, seq.to_bytes()
    fork = seq.fork()
    assert cache.stats().bytes == before
    sequels = []
    for copy in (fork, cache.from_bytes(snapshot)):
        out = copy.attend(0, *qkv(300, heads=2, seed=1))
        copy.evict(0.3)
        sequels.append((out.tobytes(), copy.to_bytes()))
    assert sequels[0] == sequels[1]
    assert seq.to_bytes() == snapshot


def test_a_snapshot_without_them_loads_into_a_cache_with_them_but_not_the_reverse():
    bare, full = summarizing(summaries=0), summarizing()
    assert full.from_bytes(evicted(bare).to_bytes()).length() == 800
    with pytest.raises(tightkv.SnapshotError, match="summaries"):
        bare.from_bytes(evicted(full).to_bytes())


def test_what_was_taken_back_or_removed_is_in_no_summary():
    q, k, v = qkv(801)
    v[..., 0], v[500:800, :, 0] = 0, 1000
    for forget in (lambda seq: seq.truncate(500), lambda seq: seq.remove(500, 800)):
        seq = summarizing("streaming", format="exact").sequence()
        seq.attend(0, q[:800], k[:800], v[:800])
        seq.evict(0.25)
        forget(seq)
        assert seq.attend(0, q[800:], k[800:], v[800:])[0, 0, 0] == 0


def test_a_short_rollback_keeps_them_and_retain_drops_them():
    seq = evicted(summarizing())
    before = summary_positions(seq)
    seq.rollback(16)
    assert summary_positions(seq) == before
    seq.retain(0, 0, seq.read(0, 0)[0])
    assert summary_positions(seq) == []


def test_they_move_down_with_the_tokens_when_a_gap_is_closed():
    seq = evicted(summarizing(format="exact", dtype="float32"))
    before = summary_positions(seq)
    seq.remove(0, 3, close_gap=True)
    assert summary_positions(seq) == [position - 3 for position in before]
    step = qkv(1, heads=2, seed=9)
    expected = expected_output(seq, *step)
    assert error(seq.attend(0, *step)[0], expected) < 1e-5


@pytest.mark.parametrize(
    ("value", "kind"), [(-1, ValueError), (1025, ValueError), (1.5, TypeError)]
)
def test_a_bad_number_is_refused(value, kind):
    with pytest.raises(kind, match=f"summaries is {value}"):
        summarizing(summaries=value)
