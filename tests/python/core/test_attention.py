import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reference import (
    FORMATS,
    USUAL_ERROR,
    assert_sees,
    attend_in_chunks,
    attention,
    contents,
    error,
    expected_step,
    make_cache,
    normal,
    probe,
    qkv,
)

pytestmark = pytest.mark.usefixtures("isa")


@given(
    format=st.sampled_from(FORMATS),
    dim=st.sampled_from([24, 64, 96, 128, 200]),
    value_dim=st.sampled_from([32, 64, 90]),
    kv_heads=st.integers(1, 3),
    group=st.sampled_from([1, 2, 3, 5, 7, 16]),
    chunks=st.lists(st.sampled_from([1, 2, 15, 63, 64, 65, 190]), min_size=2, max_size=5),
    recent=st.sampled_from([0, 20, 128]),
    sinks=st.sampled_from([0, 4, 70]),
    window=st.sampled_from([None, 1, 50, 200]),
    softcap=st.sampled_from([None, 2.0, 50.0]),
    sink_logits=st.booleans(),
    threads=st.integers(1, 2),
)
def test_attention_matches_float64_over_what_was_read(
    format,
    dim,
    value_dim,
    kv_heads,
    group,
    chunks,
    recent,
    sinks,
    window,
    softcap,
    sink_logits,
    threads,
):
    seq = make_cache(
        kv_heads=kv_heads,
        head_dim=dim,
        value_dim=value_dim,
        format=format,
        dtype="float32",
        recent=recent,
        sinks=sinks,
        window=window,
        threads=threads,
    ).sequence()
    heads = kv_heads * group
    options = {"softcap": softcap, "sink_logits": normal(0, heads) if sink_logits else None}
    bound = 1e-5 if format == "exact" else 0.02
    for seed, tokens in enumerate(chunks):
        inputs = qkv(tokens, heads, kv_heads, dim, value_dim, seed)
        expected, expected_lse = expected_step(
            seq, 0, *inputs, window=window, sinks=sinks, **options
        )
        out, lse = seq.attend(0, *inputs, return_lse=True, **options)
        assert error(out, expected) <= bound
        assert abs(lse - expected_lse).max() <= bound


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_long_lane_is_split_over_threads(format, threads):
    q, k, v = qkv(9000, 4, 1, 128)
    seq = make_cache(head_dim=128, format=format, dtype="float32", threads=threads).sequence()
    seq.append(0, k[:-2], v[:-2])
    step = q[-2:], k[-2:], v[-2:]
    expected, _ = expected_step(seq, 0, *step)
    assert error(seq.attend(0, *step), expected) <= (1e-5 if format == "exact" else 0.02)


@pytest.mark.parametrize("format", FORMATS)
def test_many_equal_weights_do_not_overflow_float16(format):
    seq = make_cache(format=format).sequence()
    zeros = np.zeros((40_000, 1, 64), np.float16)
    seq.append(0, zeros, zeros + 8)
    assert np.allclose(seq.attend(0, zeros[:1]), 8, rtol=2e-3)


@pytest.mark.parametrize("format", ["exact", "int8"])
@pytest.mark.parametrize("chunks", [[100], [1] * 100, [37, 63], [15, 17, 33, 35]])
def test_partly_masked_pages_are_masked_rightly(format, chunks, sealing):
    seq = make_cache(head_dim=128, format=format, **sealing).sequence()
    for t, row in enumerate(attend_in_chunks(seq, *probe(0, 100, 128), chunks)):
        assert_sees(row[0], range(t + 1), format)
    inputs = qkv(1100, dim=128)
    seq.truncate(0)
    assert error(attend_in_chunks(seq, *inputs, chunks * 11), attention(*inputs)) < 0.02


@pytest.mark.parametrize(
    ("heads", "kv_heads"), [(14, 2), (28, 4), (40, 8), (24, 4), (64, 4), (71, 1)]
)
def test_query_heads_read_their_own_kv_head(heads, kv_heads, sealing):
    q, k, _ = qkv(270, heads, kv_heads)
    v = np.broadcast_to(np.arange(1, kv_heads + 1, dtype=np.float32)[:, None], k.shape)
    seq = make_cache(kv_heads=kv_heads, format="int4", **sealing).sequence()
    seq.append(0, k[:266], v[:266])
    out = attend_in_chunks(seq, q[266:], k[266:], v[266:], [3, 1])
    assert np.allclose(out, (np.arange(heads) // (heads // kv_heads) + 1)[:, None], rtol=0.01)


def test_no_option_is_dropped():
    ones = np.ones((2, 1, 1), np.float32)
    k, v = ones * np.float32([[[100]], [[75]]]), ones * np.float32([[[1]], [[0]]])
    out = make_cache(head_dim=1).sequence().attend(0, ones, k, v, scale=2, softcap=50)
    assert out[1, 0, 0] == pytest.approx(0.5532, abs=1e-4)
    out = make_cache(head_dim=1).sequence().attend(0, 0 * v[:1], k[:1], v[:1], sink_logits=[0])
    assert out[0, 0, 0] == pytest.approx(0.5)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("peak", [0, 10, 300, 639])
def test_one_huge_logit_takes_all_the_weight(format, peak, sealing):
    _, k, v = qkv(640)
    q = np.ones((1, 1, 64), np.float32)
    k[peak] = 305 / 8
    seq = make_cache(format=format, **sealing).sequence()
    seq.append(0, k, v)
    out = seq.attend(0, q)[0, 0]
    assert error(out, seq.read(0, 0)[2][peak]) < 1e-3
    assert error(out, v[peak, 0]) <= 1.2 * USUAL_ERROR[format]


def test_queries_alone_change_nothing():
    q, k, v = qkv(400, 2)
    cache = make_cache(policy="h2o")
    seq = cache.sequence()
    seq.attend(0, q, k, v)
    before = contents(seq), seq.scores(0, 0).tobytes(), cache.stats().bytes
    assert error(seq.attend(0, q[100:]), attention(q[100:], k, v)) < 0.02
    assert (contents(seq), seq.scores(0, 0).tobytes(), cache.stats().bytes) == before


def test_one_call_serves_sequences_of_different_lengths():
    cache = make_cache(kv_heads=2, format="int4")
    seqs = [cache.sequence() for _ in range(3)]
    for seq, held in zip(seqs, [3000, 0, 70], strict=True):
        seq.append(0, *qkv(held, kv_heads=2, seed=held)[1:])
    seqs.append(seqs[2].fork())
    lengths = [1, 130, 0, 5]
    inputs = qkv(sum(lengths), 6, 2)
    parts = zip(*(np.split(x, np.cumsum(lengths)[:-1]) for x in inputs), strict=True)
    expected = [expected_step(seq, 0, *part) for seq, part in zip(seqs, parts, strict=True)]
    results = cache.attend(0, seqs, *inputs, lengths, return_lse=True)
    for actual, pieces in zip(results, zip(*expected, strict=True), strict=True):
        assert error(actual, np.concatenate(pieces)) < 0.01
    assert [seq.length() for seq in seqs] == [3001, 130, 70, 75]


def test_values_at_the_end_of_float16_stay_finite():
    q, k, _ = qkv(400, dtype=np.float16)
    seq = make_cache(format="int4", recent=0).sequence()
    out = attend_in_chunks(seq, q, k, np.full_like(k, 65504), [200, 200])
    assert np.allclose(out.astype(np.float32), 65504, rtol=0.01)
