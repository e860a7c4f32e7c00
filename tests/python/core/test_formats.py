import itertools

import ml_dtypes
import numpy as np
import pytest

from reference import (
    FORMATS,
    QUANTIZED,
    USUAL_ERROR,
    attend_in_chunks,
    attention,
    contents,
    error,
    expected_step,
    make_cache,
    normal,
    qkv,
)

pytestmark = pytest.mark.usefixtures("isa")

TYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def round_trip(tokens, **options):
    seq = make_cache(head_dim=tokens.shape[2], **options).sequence()
    seq.append(0, tokens, tokens)
    return seq.read(0, 0)[1:]


@pytest.mark.parametrize("format", QUANTIZED)
@pytest.mark.parametrize("dim", [1, 33, 64, 80, 96, 128, 160, 1024])
def test_tokens_read_back_within_the_usual_error(format, dim):
    tokens = normal(dim, 256, 1, dim)
    for side in round_trip(tokens, format=format, sinks=0, recent=0):
        assert 0 < error(side, tokens[:, 0]) <= USUAL_ERROR[format]


@pytest.mark.parametrize("format", QUANTIZED)
def test_a_large_constant_in_some_key_channels_costs_nothing(format, sealing):
    q, k, v = qkv(1000, dim=128)
    shifted = k.copy()
    shifted[..., [62, 63, 126, 127]] += 300
    errors = []
    for keys in (k, shifted):
        seq = make_cache(head_dim=128, format=format, dtype="float32", **sealing).sequence()
        out = attend_in_chunks(seq, q, keys, v, [100] * 10)
        errors.append(error(out[500:], attention(q[500:], keys, v)))
    assert errors[1] <= 1.2 * errors[0]


@pytest.mark.parametrize("format", QUANTIZED)
@pytest.mark.parametrize("window", [None, 300])
def test_what_is_stored_depends_only_on_the_tokens(format, window):
    _, k, v = qkv(500, kv_heads=2, dtype=np.float16)
    results = []
    for step, threads in [(500, 1), (1, 2), (37, 3)]:
        cache = make_cache(kv_heads=2, format=format, threads=threads, window=window, sinks=4)
        seq = cache.sequence()
        for start in range(0, 500, step):
            seq.append(0, k[start : start + step], v[start : start + step])
        results.append((contents(seq, heads=2), cache.stats().bytes))
    assert results[0] == results[1] == results[2]
    for read, given in zip(seq.read(0, 1)[1:], (k[:, 1], v[:, 1]), strict=True):
        assert np.array_equal(read[:4], given[:4])
        assert np.array_equal(read[-128:], given[-128:])
        assert not np.array_equal(read[-200], given[-200])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("pattern", [[0], [0.01], [100], [1.0, 1.0001]])
def test_a_zero_or_tiny_range_keeps_its_value(format, pattern, sealing):
    tokens = np.resize(np.float32(pattern), (320, 1, 64))
    for side in round_trip(tokens, format=format, dtype="float32", **sealing):
        assert np.linalg.norm(side - tokens[:, 0]) <= USUAL_ERROR[format] * np.linalg.norm(tokens)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("others", [0, 1])
def test_scales_span_the_range_of_bfloat16(format, others, sealing):
    tokens = others * normal(0, 320, 1, 64)
    tokens[10], tokens[10, 0, 5] = 1, -131072
    tokens[11] = 2.0**-30
    tokens[80], tokens[81] = 2.0**127, 2.0**-100
    for side in round_trip(tokens, format=format, dtype="bfloat16", **sealing):
        assert np.isfinite(side).all()
        for row in (10, 11, 80, 81):
            assert error(side[row], tokens[row, 0]) <= USUAL_ERROR[format]
    with pytest.raises(ValueError, match=r'k\[10, 0, 5\] is -131072.*dtype="bfloat16"'):
        round_trip(tokens, format=format, dtype="float16", **sealing)


@pytest.mark.parametrize(("given", "stored"), list(itertools.product(TYPES, TYPES)))
def test_types_are_converted_by_value(given, stored):
    tokens = normal(0, 50, 1, 64) * np.logspace(-9, 3, 64, dtype=np.float32)
    tokens[0] = 1.5
    tokens = tokens.astype(TYPES[given])
    expected = tokens.astype(np.float32).astype(TYPES[stored]).astype(np.float32)
    for side in round_trip(tokens, dtype=stored):
        assert np.array_equal(side, expected[:, 0])
    out = make_cache(dtype=stored).sequence().attend(0, tokens[:1], tokens[:1], tokens[:1])
    assert out.dtype == tokens.dtype
    assert np.allclose(out.astype(np.float32), 1.5, rtol=1e-6)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "dims", [(d, d) for d in (1, 33, 80, 96, 100, 112, 256, 512)] + [(192, 128)]
)
def test_heads_of_any_size_do_not_leak_into_each_other(format, dims, sealing):
    level = np.float32([1, 1000])[None, :, None]
    k, v = (np.broadcast_to(level, (260, 2, dim)) for dim in dims)
    cache = make_cache(kv_heads=2, head_dim=dims[0], value_dim=dims[1], format=format, **sealing)
    seq = cache.sequence()
    seq.append(0, k, v)
    out = seq.attend(0, np.zeros((1, 2, dims[0]), np.float32))
    for head in range(2):
        _, keys, values = seq.read(0, head)
        for actual, expected in [
            (keys, k[:, head]),
            (values, v[:, head]),
            (out[0, head], v[0, head]),
        ]:
            assert error(actual, expected) <= USUAL_ERROR[format]


@pytest.mark.parametrize(
    ("keys", "values"), [("exact", "int4"), ("int4", "exact"), ("int8", "int2")]
)
def test_formats_and_shapes_differ_by_side_and_by_layer(keys, values):
    cache = make_cache(
        layers=2,
        kv_heads=[1, 3],
        head_dim=[64, 32],
        format=["exact", keys],
        value_format=[None, values],
        recent=0,
    )
    seq = cache.sequence()
    q, k, v = qkv(300, 6, 3, 32)
    seq.append(1, k[:299], v[:299])
    for read, given, format in zip(seq.read(1, 2)[1:], (k, v), (keys, values), strict=True):
        assert USUAL_ERROR[format] / 8 < error(read, given[:299, 2]) <= USUAL_ERROR[format]
    expected, _ = expected_step(seq, 1, q[299:], k[299:], v[299:])
    assert error(seq.attend(1, q[299:], k[299:], v[299:]), expected) < 0.02
    assert (seq.length(0), seq.length(1)) == (0, 300)


@pytest.mark.parametrize("format", ["int4", "int3", "int2"])
@pytest.mark.parametrize("step", [1, 64])
def test_keys_are_rounded_to_suit_the_queries(format, step):
    _, k, v = qkv(640)
    q = normal(1, 640, 2, 6) @ normal(2, 6, 64)
    aware, plain = (make_cache(format=format).sequence() for _ in range(2))
    attend_in_chunks(aware, q, k, v, [step] * (640 // step))
    plain.append(0, k, v)
    misses = [np.linalg.norm(q[:, 0] @ (s.read(0, 0)[1] - k[:, 0]).T) for s in (aware, plain)]
    assert misses[0] < 0.65 * misses[1]
