"""`remove`, against tokens that were embedded where they end up."""

from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray

import tightkv
from reference import attend_lanes, attention, contents, error, inv_freq, make_cache, qkv, rotate

ROPE = tightkv.Rope(inv_freq(64))
Floats = NDArray[np.float32]


def embed(x: Floats, rope: tightkv.Rope = ROPE, start: int = 0) -> Floats:
    positions = range(start, start + len(x))
    embedded: Floats = rotate(x, positions, np.array(rope.inv_freq), rope.interleaved)
    return embedded


def filled(tokens: int, **options: Any) -> tightkv.Sequence:
    seq: tightkv.Sequence = make_cache(**{"rope": ROPE, **options}).sequence()
    seq.attend(0, *qkv(tokens))
    return seq


@pytest.mark.parametrize(
    "rope",
    [ROPE, tightkv.Rope(inv_freq(24)), tightkv.Rope(inv_freq(24), True), tightkv.Rope.none()],
    ids=["whole", "partial", "interleaved", "none"],
)
def test_closing_gaps_is_as_if_tokens_had_been_stored_there(isa: str, rope: tightkv.Rope) -> None:
    q, k, v = qkv(500, heads=2)
    seq = make_cache(format="exact", dtype="float32", rope=rope).sequence()
    seq.append(0, embed(k[:400], rope), v[:400])
    kept = list(range(400))
    for start, stop in [(100, 130), (2, 9), (200, 201), (0, 1), (340, 350)]:
        seq.remove(start, stop, close_gap=True)
        del kept[start:stop]
    assert seq.length() == len(kept)

    k, v = embed(k[[*kept, *range(400, 500)]], rope), v[[*kept, *range(400, 500)]]
    q = embed(q[400:], rope, len(kept))
    assert error(seq.attend(0, q, k[-100:], v[-100:]), attention(q, k, v)) < 1e-5
    positions, keys, _ = seq.read(0, 0)
    assert positions.tolist() == list(range(len(k)))
    assert error(keys, k[:, 0]) < 1e-6


def test_an_open_gap_leaves_positions_and_needs_no_rope() -> None:
    seq = filled(300, rope=None)
    positions, keys, values = seq.read(0, 0)
    seq.remove(70, 90)
    seq.remove(80, 200)
    assert seq.length() == 300
    kept = (positions < 70) | (positions >= 200)
    lane = (positions[kept], keys[kept], values[kept])
    assert all(map(np.array_equal, seq.read(0, 0), lane))
    q = qkv(3)[0]
    assert error(seq.attend(0, q), attend_lanes(q, [lane], 300)[0]) < 0.02


def test_200_removals_cost_no_accuracy_and_no_memory_and_spare_a_fork() -> None:
    q, k, v = qkv(3000, heads=4)
    cache = make_cache(format="int4", rope=ROPE)
    seq = cache.sequence()
    seq.append(0, embed(k), v)
    fork = seq.fork()
    before, size = contents(fork), cache.stats().bytes
    random = np.random.default_rng(0)
    kept = list(range(3000))
    for _ in range(200):
        start = int(random.integers(len(kept) - 5))
        seq.remove(start, start + 5, close_gap=True)
        del kept[start : start + 5]
    assert cache.stats().bytes == size
    assert contents(fork) == before

    q, k, v = embed(q[:32], start=len(kept) - 32), embed(k[kept]), v[kept]
    fresh = cache.sequence()
    fresh.append(0, k, v)
    expected = attention(q, k, v)
    assert error(seq.attend(0, q), expected) < 1.3 * error(fresh.attend(0, q), expected)


@pytest.mark.parametrize("policy", ["snapkv", "tova"])
def test_remembered_queries_move_with_their_tokens(policy: str) -> None:
    q, k, v = qkv(300)
    cache = make_cache(format="exact", dtype="float32", rope=ROPE, policy=policy)
    seq, fresh = cache.sequence(), cache.sequence()
    seq.attend(0, embed(q), embed(k), v)
    seq.remove(50, 120, close_gap=True)
    kept = np.r_[:50, 120:300]
    fresh.attend(0, embed(q[kept]), embed(k[kept]), v[kept])
    np.testing.assert_allclose(seq.scores(0, 0), fresh.scores(0, 0), rtol=1e-4)


def test_running_scores_stay_with_their_tokens() -> None:
    seq = filled(300, policy="echo")
    scores = seq.scores(0, 0)
    seq.remove(50, 120, close_gap=True)
    assert np.array_equal(seq.scores(0, 0), scores[np.r_[:50, 120:300]])


def test_protected_positions_move_with_their_tokens() -> None:
    seq = filled(300, sinks=0, recent=0, policy="streaming")
    seq.protect([10, 60, 150])
    seq.remove(50, 100, close_gap=True)
    seq.evict(0.01)
    assert seq.read(0, 0)[0].tolist() == [10, 100, 249]


def test_a_window_takes_what_it_has_freed_for_evicted() -> None:
    seq = filled(1000, window=100, sinks=4)
    seq.remove(800, 990, close_gap=True)
    assert seq.read(0, 0)[0].tolist() == [*range(4), *range(800, 810)]
    seq.rollback(64)
    assert seq.read(0, 0)[0].tolist() == list(range(4))


@pytest.mark.parametrize("close_gap", [False, True])
def test_an_edited_sequence_is_no_prefix(close_gap: bool) -> None:
    cache = make_cache(rope=tightkv.Rope.none())
    store, seq = tightkv.PrefixStore(cache), cache.sequence()
    seq.attend(0, *qkv(300))
    seq.remove(4, 68, close_gap=close_gap)
    assert store.put(range(seq.length()), seq) == 0
    seq.truncate(0)
    seq.attend(0, *qkv(300))
    assert store.put(range(300), seq) == 260


@pytest.mark.parametrize(
    ("start", "stop", "reason"),
    [
        (20, 10, "start 20 to stop 10.*pass 0 <= start <= stop <= 100"),
        (90, 101, "stop 101 in a sequence of length 100"),
        (-1, 5, "start -1"),
        (10, 20, "layer 1 has no rope; make the cache with rope"),
    ],
)
def test_a_refusal_changes_no_layer(start: int, stop: int, reason: str) -> None:
    seq = make_cache(layers=2, rope=[ROPE, None]).sequence()
    for layer in range(2):
        seq.attend(layer, *qkv(100))
    before = seq.to_bytes()
    with pytest.raises(ValueError, match=reason):
        seq.remove(start, stop, close_gap=True)
    assert seq.to_bytes() == before
