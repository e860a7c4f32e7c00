"""Files of version 1 open in every release. See tests/data/snapshots/README.md."""

from pathlib import Path

import numpy as np
import pytest

import tightkv
from reference import FORMATS
from tightkv._snapshot_settings import saved_keywords

FOLDER = Path(__file__).parents[2] / "data" / "snapshots" / "v1"


def summary(seq):
    """A row for each token: layer, position, weighted sums of its key and its value, score."""
    rows = []
    for layer in range(2):
        positions, *sides = seq.read(layer, 0)
        sums = [side @ (np.arange(side.shape[1]) % 7 - 2.5) for side in sides]
        scores = seq.scores(0, 0).clip(max=1e6) if layer == 0 else 0 * positions
        rows += zip(0 * positions + layer, positions, *sums, scores, strict=True)
    return np.array(rows)


@pytest.mark.parametrize("format", FORMATS)
def test_a_committed_snapshot_holds_what_it_did(format, isa):
    path = FOLDER / f"{format}.safetensors"
    seq = tightkv.Cache(**saved_keywords(path)).load(path)
    found, expected = summary(seq), np.loadtxt(path.with_suffix(".txt"))
    np.testing.assert_allclose(found[:, :4], expected[:, :4], atol=1e-3)
    np.testing.assert_allclose(found[:, 4], expected[:, 4], rtol=0.05, atol=1e-4)


def test_a_committed_directory_is_still_a_hit(tmp_path):
    for file in (FOLDER / "store").iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    rope = tightkv.Rope([1.0, 0.01])
    cache = tightkv.Cache(1, 1, 8, format="int2", recent=0, rope=rope, identity="version 1")
    assert tightkv.PrefixStore(cache, tmp_path).get(range(100), salt="salt").length() == 68
