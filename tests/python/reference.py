"""Plain float64 attention, and the inputs that the tests share."""

import itertools

import numpy as np

import tightkv

PAGE = 64
USUAL_ERROR = {"exact": 1e-3, "int8": 0.015, "int4": 0.13, "int3": 0.23, "int2": 0.42}
FORMATS = list(USUAL_ERROR)
QUANTIZED = FORMATS[1:]
QUERY_POLICIES = ["snapkv", "tova", "h2o", "expected_attention", "echo", "far_echo"]
POLICIES = ["streaming", "knorm", "keydiff", *QUERY_POLICIES]


def make_cache(**options):
    return tightkv.Cache(**{"layers": 1, "kv_heads": 1, "head_dim": 64, **options})


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def qkv(tokens, heads=1, kv_heads=1, dim=64, value_dim=None, seed=0, dtype=np.float32):
    return (
        normal([seed, 0], tokens, heads, dim, dtype=dtype),
        normal([seed, 1], tokens, kv_heads, dim, dtype=dtype),
        normal([seed, 2], tokens, kv_heads, value_dim or dim, dtype=dtype),
    )


def error(actual, expected):
    """Relative L2 distance."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def softmax(logits):
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def attend_lanes(
    q, lanes, length, window=None, sinks=0, scale=None, softcap=None, sink_logits=None
):
    """The output and log-sum-exp of the last queries. `lanes` has (positions, keys, values)."""
    tokens, heads, dim = q.shape
    at = np.arange(length - tokens, length)[:, None]
    outs, lses = [], []
    for head in range(heads):
        positions, keys, values = lanes[head // (heads // len(lanes))]
        logits = q[:, head].astype(np.float64) @ keys.astype(np.float64).T
        logits *= dim**-0.5 if scale is None else scale
        if softcap:
            logits = softcap * np.tanh(logits / softcap)
        seen = positions <= at
        if window:
            seen &= (positions > at - window) | (positions < sinks)
        logits = np.where(seen, logits, -np.inf)
        lse = np.logaddexp.reduce(logits, axis=1)
        if sink_logits is not None:
            lse = np.logaddexp(lse, sink_logits[head])
        outs.append(np.exp(logits - lse[:, None]) @ values.astype(np.float64))
        lses.append(lse)
    return np.stack(outs, 1), np.stack(lses, 1)


def attention(q, k, v, **options):
    lanes = [(np.arange(len(k)), k[:, head], v[:, head]) for head in range(k.shape[1])]
    return attend_lanes(q, lanes, len(k), **options)[0]


def expected_step(seq, layer, q, k, v, **options):
    """What `attend` must give: attention over what `read` returns, plus the call's own tokens."""
    start = seq.length(layer)
    lanes = []
    for head in range(k.shape[1]):
        own = (np.arange(start, start + len(k)), k[:, head], v[:, head])
        lanes.append(
            [np.concatenate(pair) for pair in zip(seq.read(layer, head), own, strict=True)]
        )
    return attend_lanes(q, lanes, start + len(k), **options)


def attend_in_chunks(seq, q, k, v, chunks, layer=0, **options):
    cuts = np.cumsum([0, *chunks])
    parts = [slice(a, b) for a, b in itertools.pairwise(cuts)]
    return np.concatenate([seq.attend(layer, q[s], k[s], v[s], **options) for s in parts])


def probe(start, stop, dim=64, heads=1, dtype=np.float32):
    """Zero queries and keys, and one-hot values, so that the output spells out what was seen."""
    values = np.eye(dim, dtype=dtype)[np.arange(start, stop) % dim][:, None].repeat(heads, 1)
    return np.zeros_like(values), np.zeros_like(values), values


def assert_sees(row, positions, format="int8"):
    expected = np.bincount(np.asarray(positions) % len(row), minlength=len(row)) / len(positions)
    assert error(row, expected) <= USUAL_ERROR[format]


def contents(seq, layers=1, heads=1):
    """Everything that can be read, in a form that compares bit for bit."""
    return [
        (seq.length(layer), [array.tobytes() for array in seq.read(layer, head)])
        for layer in range(layers)
        for head in range(heads)
    ]


def inv_freq(dim, base=10_000.0):
    return base ** -(np.arange(0, dim, 2) / dim)


def rotate(x, positions, frequencies, interleaved=False):
    """Applies RoPE to `x`, [tokens, heads, dim]."""
    pairs = np.arange(len(frequencies))
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    angles = np.asarray(positions, np.float64)[:, None, None] * frequencies
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles)
    result = x.astype(np.float64)
    result[..., first], result[..., second] = turned.real, turned.imag
    return result.astype(x.dtype)
