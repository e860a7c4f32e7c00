"""Whoever names no policy gets the best that the data allow, and a rollback leaves it no trace."""

import numpy as np
import pytest

import tightkv
from reference import error

DIM, TOKENS = 64, 700
ROPE = tightkv.Rope(10_000.0 ** -(np.arange(0, DIM, 2) / DIM))
Q, K, V = (
    np.random.default_rng(seed).standard_normal((TOKENS + 100, heads, DIM)).astype(np.float16)
    for seed, heads in enumerate([4, 2, 2])
)


def make_cache(policy=None, **options):
    options = {"format": "exact", "recent": 16, "rope": ROPE, "identity": "x"} | options
    return tightkv.Cache(1, 2, DIM, policy=policy, **options)


def attend(seq, stop, step=TOKENS, loudness=1):
    for start in range(seq.length(), stop, step):
        tokens = slice(start, min(start + step, stop))
        seq.attend(0, Q[tokens] * np.float16(loudness), K[tokens], V[tokens])
    return seq


def held(seq):
    return [seq.read(0, head)[0].tolist() for head in range(2)]


def kept(seq, *fractions):
    for keep in fractions or [0.25]:
        seq.evict(keep)
    return held(seq)


@pytest.mark.parametrize("step", [1, 100, TOKENS])
@pytest.mark.parametrize("rope", [ROPE, None])
def test_attended_tokens_are_evicted_as_far_echo_would_every_time(step, rope):
    ours, named = (make_cache(x, rope=rope).sequence() for x in (None, "far_echo"))
    assert kept(attend(ours, TOKENS, step), 0.6, 0.5) == kept(attend(named, TOKENS, step), 0.6, 0.5)


def test_a_budget_brings_far_echo_and_summaries():
    policies = None, tightkv.Policy("far_echo", summaries=32), "keydiff"
    ours, best, worse = (
        held(attend(make_cache(x, budget=200).sequence(), TOKENS, 100)) for x in policies
    )
    assert ours == best != worse


@pytest.mark.parametrize("attended", [0, 5])
def test_appended_tokens_are_evicted_by_their_keys(attended):
    def filled(policy):
        seq = make_cache(policy).sequence()
        seq.append(0, K[: TOKENS - attended], V[: TOKENS - attended])
        return attend(seq, TOKENS)

    assert kept(filled(None)) == kept(filled("keydiff"))


def test_a_few_appended_tokens_keep_their_share():
    seq = make_cache().sequence()
    seq.append(0, K[:204], V[:204])
    for head in kept(attend(seq, TOKENS)):
        assert sum(4 <= x < 204 for x in head) == pytest.approx(len(head) * 200 / TOKENS, abs=3)


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.parametrize("reader", [{}, {"budget": 300}, {"policy": "far_echo"}])
def test_a_prefix_brings_its_scores_to_any_cache_that_goes_by_them(tmp_path, in_memory, reader):
    cache = make_cache(**reader)
    writer = cache if in_memory else make_cache(budget=5000)
    store = tightkv.PrefixStore(writer, None if in_memory else tmp_path)
    seq = attend(writer.sequence(), 260)
    store.put(range(260), seq)
    hit = (store if in_memory else tightkv.PrefixStore(cache, tmp_path)).get(range(261))
    np.testing.assert_array_equal(hit.scores(0, 1), seq.scores(0, 1))


@pytest.mark.parametrize("policy", ["h2o", "snapkv", "keydiff"])
def test_other_policies_share_its_pages_and_not_its_scores(tmp_path, policy):
    writer = make_cache()
    tightkv.PrefixStore(writer, tmp_path).put(range(260), attend(writer.sequence(), 260))
    hit = tightkv.PrefixStore(make_cache(policy), tmp_path).get(range(261))
    appended = make_cache(policy).sequence()
    appended.append(0, K[:260], V[:260])
    assert hit.length() == 260
    assert kept(attend(hit, 400)) == kept(attend(appended, 400))


@pytest.mark.parametrize("policy", [None, "far_echo", "echo", "h2o", "expected_attention"])
@pytest.mark.parametrize(("draft", "accepted"), [(64, 0), (1, 0), (8, 3), (64, 63)])
@pytest.mark.parametrize("saved", [False, True])
def test_a_rejected_draft_leaves_no_trace_in_the_scores(policy, draft, accepted, saved, isa):
    cache = make_cache(policy)
    plain = attend(cache.sequence(), 500)
    drafted = attend(plain.fork(), 500 + draft, loudness=3)
    drafted = cache.from_bytes(drafted.to_bytes()) if saved else drafted
    drafted.rollback(draft - accepted)
    for stop, loudness in (500 + accepted, 3), (600, 1):
        scores = [attend(seq, stop, loudness=loudness).scores(0, 1)[4:] for seq in (drafted, plain)]
        assert error(*scores) < 1e-5
    assert kept(drafted) == kept(plain)


@pytest.mark.parametrize("policy", [None, "echo"])
@pytest.mark.parametrize(("tokens", "step"), [(64, 1), (64, 5), (200, 200)])
def test_nor_do_many_steps_or_a_long_call(policy, tokens, step):
    plain = attend(make_cache(policy, format="int4", recent=300).sequence(), 500)
    tried = attend(plain.fork(), 500 + tokens, step)
    tried.rollback(tokens)
    np.testing.assert_array_equal(tried.scores(0, 0), plain.scores(0, 0))
