"""Each policy against its formula, in float64. Those that kvpress has follow its definitions."""

import numpy as np
import pytest

import tightkv
from reference import attend_in_chunks, error, inv_freq, make_cache, normal, qkv, rotate, softmax

pytestmark = pytest.mark.usefixtures("isa")

N, KV_HEADS, GROUP, DIM = 300, 2, 3, 48
FREQUENCIES = inv_freq(DIM)
PLAIN_Q, K, V = qkv(N, KV_HEADS * GROUP, KV_HEADS, DIM)
PLAIN_Q = PLAIN_Q + normal(7, KV_HEADS * GROUP, DIM)
Q = rotate(PLAIN_Q, range(N), FREQUENCIES)
K = K + normal(8, KV_HEADS, DIM)
KEYS = K.astype(np.float64).repeat(GROUP, 1)  # One for each query head.


def by_kv_head(per_query_head):
    return per_query_head.reshape(KV_HEADS, GROUP, -1)


def causal_weights():
    """[query head, query, key]"""
    logits = np.einsum("qhd,khd->hqk", Q, KEYS) / DIM**0.5
    return softmax(np.where(np.tri(N, dtype=bool), logits, -np.inf))


def pinned(scores, where):
    scores[:, where] = np.inf
    return scores


def streaming():
    return np.tile(np.arange(-N, 0.0), (KV_HEADS, 1))


def knorm():
    return -np.linalg.norm(K, axis=2).T


def keydiff():
    units = K / np.linalg.norm(K, axis=2, keepdims=True)
    mean = units.mean(0)
    return -(units * mean / np.linalg.norm(mean, axis=1, keepdims=True)).sum(2).T


def snapkv(window=64, kernel=15):
    mean = by_kv_head(causal_weights()[:, -window:, :-window].mean(1)).mean(1)
    smooth = [np.convolve(row, np.ones(kernel) / kernel, "same") for row in mean]
    return np.pad(smooth, [(0, 0), (0, window)], constant_values=np.inf)


def tova():
    return pinned(np.tile(causal_weights()[:, -1].mean(0), (KV_HEADS, 1)), -1)


def h2o(mean=1):
    """Summed over the group, where kvpress averages: the order is the same."""
    return by_kv_head(causal_weights().sum(1)).sum(1) / (np.arange(N, 0, -1) if mean else 1)


def expected_attention(ahead=512, epsilon=0.01):
    basis = np.broadcast_to(np.eye(DIM), (ahead, DIM, DIM))
    turn = rotate(basis, range(N, N + ahead), FREQUENCIES).mean(0)
    logits = []
    for head in range(KV_HEADS * GROUP):
        future, keys = PLAIN_Q[4:, head] @ turn, KEYS[4:, head]
        spread = ((keys @ np.cov(future.T, bias=True)) * keys).sum(1)
        logits.append(keys @ future.mean(0) / DIM**0.5 + spread / (2 * DIM))
    scores = (by_kv_head(softmax(np.array(logits))).mean(1) + epsilon) * np.linalg.norm(
        V[4:], axis=2
    ).T
    return np.pad(scores, [(0, 0), (4, 0)], constant_values=np.inf)


def echo(ends, ahead=128):
    scores = np.zeros((KV_HEADS, N))
    for start, end in zip([0, *ends], ends, strict=False):
        moved = rotate(PLAIN_Q[start:end], [end + ahead] * (end - start), FREQUENCIES)
        weights = softmax(np.einsum("qhd,khd->hqk", moved, KEYS[:end]) / DIM**0.5)
        scores[:, :end] = np.maximum(scores[:, :end], by_kv_head(weights.max(1)).max(1))
    return scores


def far_echo(ends, chunk, ahead=128, far=2048, fresh=128):
    """The lane's sinks are 0 to 3, and it is shorter than `reach`."""
    scores, everything = np.zeros((KV_HEADS, N)), np.arange(N)

    def logits(asking, standing):
        moved = rotate(PLAIN_Q[asking], standing, FREQUENCIES)
        return np.einsum("qhd,khd->hqk", moved, KEYS) / DIM**0.5

    def log_sum(logits, seen):
        return np.logaddexp.reduce(np.where(seen, logits, -np.inf), axis=-1, keepdims=True)

    for start, end in zip([0, *ends], ends, strict=False):
        asking = np.arange(max(start - 2, 0), end)
        age = asking[:, None] - everything
        rivals = log_sum(logits(asking, asking), (age >= 0) & ((age < 32) | (everything < 4)))
        for distance, oldest, others in [(ahead, 0, -np.inf), (far, end - chunk, rivals)]:
            own = logits(asking, [end + distance] * len(asking))
            scoring = (everything >= max(oldest, 4)) & (everything < end)
            seen = scoring | ((everything < 4) & (distance == ahead))
            weights = np.exp(own - np.logaddexp(log_sum(own, seen), others)) * scoring
            scores = np.maximum(scores, by_kv_head(weights.max(1)).max(1))
    return scores * (1 + (min(fresh, N / 32) / (N - everything)) ** 2)


def scored(policy, chunks, format="exact"):
    seq = make_cache(
        kv_heads=KV_HEADS,
        head_dim=DIM,
        format=format,
        dtype="float32",
        recent=0,
        policy=policy,
        rope=tightkv.Rope(FREQUENCIES),
    ).sequence()
    attend_in_chunks(seq, Q, K, V, chunks)
    return seq


def assert_scores(seq, expected, bound):
    actual = np.stack([seq.scores(0, head) for head in range(KV_HEADS)])
    finite = np.isfinite(expected)
    assert np.array_equal(np.isfinite(actual), finite)
    assert error(actual[finite], expected[finite]) < bound


@pytest.mark.parametrize(("format", "bound"), [("exact", 2e-5), ("int8", 0.04)])
@pytest.mark.parametrize("chunks", [[N], [2, 250, 40, *[1] * 8]], ids=["whole", "chunked"])
@pytest.mark.parametrize(
    ("formula", "parameters"),
    [
        (streaming, {}),
        (knorm, {}),
        (keydiff, {}),
        (snapkv, {}),
        (snapkv, {"window": 7, "kernel": 3}),
        (tova, {}),
        (h2o, {}),
        (h2o, {"mean": 0}),
        (expected_attention, {}),
        (expected_attention, {"ahead": 9, "epsilon": 0}),
    ],
)
def test_scores_follow_the_formula(formula, parameters, chunks, format, bound):
    seq = scored(tightkv.Policy(formula.__name__, **parameters), chunks, format)
    assert_scores(seq, formula(**parameters), bound)


@pytest.mark.parametrize(("format", "bound"), [("exact", 2e-5), ("int8", 0.04)])
@pytest.mark.parametrize(
    ("chunk", "calls", "ends"),
    [(512, [N], [N]), (128, [N], [128, 256, N]), (128, [200, 99, 1], [128, 200, 299, N])],
)
def test_echo_follows_its_formula(chunk, calls, ends, format, bound):
    assert_scores(scored(tightkv.Policy("echo", chunk=chunk), calls, format), echo(ends), bound)


@pytest.mark.parametrize(("format", "bound"), [("exact", 2e-4), ("int8", 0.04)])
@pytest.mark.parametrize("fresh", [0, 4, 128])
@pytest.mark.parametrize(
    ("chunk", "calls", "ends"),
    [(512, [N], [N]), (128, [N], [128, 256, N]), (128, [200, 99, 1], [128, 200, 299, N])],
)
def test_far_echo_follows_its_formula(chunk, calls, ends, fresh, format, bound):
    seq = scored(tightkv.Policy("far_echo", chunk=chunk, fresh=fresh), calls, format)
    assert_scores(seq, far_echo(ends, chunk, fresh=fresh), bound)


def test_running_scores_follow_their_tokens():
    seq = scored("echo", [N])
    before = seq.scores(0, 1)
    seq.evict(0.3, share="head")
    kept = seq.read(0, 1)[0]
    assert set(kept[4:]) == set(4 + np.argsort(-before[4:])[:86])
    assert np.array_equal(seq.scores(0, 1), before[kept])
    seq.truncate(200)
    seq.append(0, K[:2], V[:2])
    assert seq.scores(0, 1).tolist() == [*before[kept[kept < 200]], 0, 0]
