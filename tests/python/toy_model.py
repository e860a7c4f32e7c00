"""Stands in for a model: a token's query, key and value depend on all the token ids up to it."""

import functools

import numpy as np

import tightkv
from reference import USUAL_ERROR, error

LAYERS, HEADS, DIM = 2, 2, 32


def toy_cache(**options):
    shape = {"layers": LAYERS, "kv_heads": HEADS, "head_dim": DIM}
    return tightkv.Cache(**{**shape, "format": "int4", "identity": "toy", **options})


def token_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, 50_000, count).tolist()


@functools.cache
def _table(layer):
    table = np.random.default_rng(layer).standard_normal((4099, 3, HEADS, DIM), np.float32)
    return table.astype(np.float16).astype(np.float32)


def states(ids, layer):
    """q, k and v, stacked, which float16 holds exactly."""
    table = _table(layer)
    rows = np.cumsum(np.multiply(ids, np.arange(1, len(ids) + 1)) + 1, dtype=np.int64) % len(table)
    return table[rows].swapaxes(0, 1)


def run(seq, ids):
    """Feeds the ids that `seq` has not seen yet, and returns every layer's output."""
    return [seq.attend(i, *states(ids, i)[:, seq.length(i) :]) for i in range(LAYERS)]


def computed(cache, ids):
    seq = cache.sequence()
    run(seq, ids)
    return seq


def assert_is_prefix(seq, ids, format="int4", window=(None, None), sinks=(4, 4)):
    """Every token that the newest can see is there, and is the one that `ids` imply."""
    length = seq.length()
    for layer in range(LAYERS):
        assert seq.length(layer) == length
        oldest = length - (window[layer] or length)
        visible = [p for p in range(length) if p < sinks[layer] or p >= oldest]
        for head in range(HEADS):
            positions, *found = seq.read(layer, head)
            assert positions.tolist() == visible
            if visible:
                expected = states(ids, layer)[1:, positions, head]
                assert error(found, expected) <= USUAL_ERROR[format]
                # Each token on its own, so that a single wrong one shows.
                assert (np.sum(found * expected, -1) > 0.5 * np.sum(expected**2, -1)).all()
