import pytest

import tightkv
from reference import (
    assert_sees,
    attend_in_chunks,
    attention,
    error,
    inv_freq,
    make_cache,
    probe,
    qkv,
    rotate,
)

pytestmark = pytest.mark.usefixtures("isa")


@pytest.mark.parametrize("window", [1, 8])
@pytest.mark.parametrize("chunks", [[1] * 9, [7, 1, 1], [8, 1], [9], [5, 40], [60, 5, 70, 1, 100]])
def test_a_query_sees_exactly_its_window(window, chunks, sealing):
    seq = make_cache(window=window, **sealing).sequence()
    length = sum(chunks)
    for t, row in enumerate(attend_in_chunks(seq, *probe(0, length), chunks)):
        assert_sees(row[0], range(max(0, t - window + 1), t + 1))
    assert seq.read(0, 0)[0].tolist() == list(range(length - window, length))


def test_sinks_survive_a_first_chunk_longer_than_the_window():
    seq = make_cache(head_dim=1024, sinks=4, window=508).sequence()
    q, k, v = probe(0, 600, 1024)
    visible = [*range(4), *range(92, 600)]
    assert_sees(seq.attend(0, q, k, v)[-1, 0], visible)
    assert_sees(seq.attend(0, q[-1:])[0, 0], visible)
    assert seq.read(0, 0)[0].tolist() == visible


@pytest.mark.parametrize("windows", [[4, None], [None, 4]])
def test_each_layer_has_its_own_window(windows, sealing):
    seq = make_cache(layers=2, window=windows, **sealing).sequence()
    for layer, window in enumerate(windows):
        assert_sees(seq.attend(layer, *probe(0, 20))[-1, 0], range(20 - (window or 20), 20))


def test_pages_that_leave_the_window_are_freed(sealing):
    cache = make_cache(window=100, **sealing)
    seqs = [cache.sequence() for _ in range(4)]
    sizes = []
    for _ in range(100):
        for seq in seqs:
            seq.attend(0, *probe(0, 64))
        sizes.append(cache.stats())
    assert sizes[-1] == sizes[5]


def test_queries_whose_window_is_gone_are_refused():
    q, k, v = qkv(500)
    seq = make_cache(window=50).sequence()
    seq.append(0, k, v)
    assert error(seq.attend(0, q[-64:]), attention(q[-64:], k, v, window=50)) < 0.02
    with pytest.raises(ValueError, match="window of layer 0 has freed"):
        seq.attend(0, q[-200:])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("rotated", [64, 16])
def test_shifted_sinks_stand_just_before_the_window(interleaved, rotated):
    frequencies = inv_freq(rotated)
    rope = tightkv.Rope(frequencies, interleaved)
    seq = make_cache(
        format="exact", dtype="float32", sinks=2, window=6, rope=rope, shift_sinks=True
    ).sequence()
    q, k, v = qkv(70, 2)
    embedded = [rotate(x, range(70), frequencies, interleaved) for x in (q, k)]
    out = attend_in_chunks(seq, *embedded, v, [20] + [1] * 50)
    for t in range(70):
        kept = [p for p in range(t + 1) if p < 2 or p > t - 6]
        placed = [rotate(x[kept], range(len(kept)), frequencies, interleaved) for x in (q, k)]
        assert error(out[t], attention(placed[0][-1:], placed[1], v[kept])[0]) < 1e-5
