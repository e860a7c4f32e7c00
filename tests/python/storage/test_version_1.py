"""Files of version 1 open in every release. See tests/data/snapshots/README.md."""

import shutil

import numpy as np
import pytest

import tightkv
from reference import FORMATS, USUAL_ERROR, error
from released_files import (
    DIM,
    POLICIES,
    VERSION_1,
    attend_both,
    evicting_cache,
    noise,
    read_rows,
    sequel,
    windowed_cache,
)
from snapshot_files import metadata_of, take_apart
from tightkv._redis import RedisBackend
from tightkv._snapshot_settings import saved_keywords

ROUNDING = 0.02  # Instruction sets round queries and weights differently.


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
    path = VERSION_1 / f"{format}.safetensors"
    seq = tightkv.Cache(**saved_keywords(path)).load(path)
    found, expected = summary(seq), np.loadtxt(path.with_suffix(".txt"))
    np.testing.assert_allclose(found[:, :4], expected[:, :4], atol=1e-3)
    np.testing.assert_allclose(found[:, 4], expected[:, 4], rtol=0.05, atol=1e-4)


def test_a_committed_directory_is_still_a_hit(tmp_path):
    for file in (VERSION_1 / "store").iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    rope = tightkv.Rope([1.0, 0.01])
    cache = tightkv.Cache(1, 1, 8, format="int2", recent=0, rope=rope, identity="version 1")
    assert tightkv.PrefixStore(cache, tmp_path).get(range(100), salt="salt").length() == 68


@pytest.mark.parametrize("policy", POLICIES)
def test_an_evicted_sequence_goes_on_as_it_did(policy, isa):
    path = VERSION_1 / "evicted" / f"{policy}.safetensors"
    held, *numbers, kept = sequel(evicting_cache(policy).load(path))
    held_then, *numbers_then, kept_then = read_rows(path.with_suffix(".txt"))
    assert held.tolist() == held_then.tolist()
    for found, expected in zip(numbers, numbers_then, strict=True):
        finite = expected < 1e6
        assert (found < 1e6).tolist() == finite.tolist()
        assert error(found[finite], expected[finite]) < ROUNDING
    assert len(kept) == len(kept_then)
    assert len(set(kept) - set(kept_then)) <= 2  # Near ties may fall either way.
    assert {50, 51} <= set(kept)


def test_a_store_with_windows_goes_on_as_it_did(tmp_path, isa):
    folder = shutil.copytree(VERSION_1 / "windowed_store", tmp_path / "store")
    store = tightkv.PrefixStore(windowed_cache(), folder)
    hits = store.get(range(133)), store.get(range(132), whole=True)
    for hit, expected in zip(hits, read_rows(VERSION_1 / "windowed_store.txt"), strict=True):
        assert hit.length() == 132
        assert error(attend_both(hit, 134), expected) < ROUNDING
    store.clear()
    assert store.get(range(133)).length() == 68
    store.unpin(range(69))
    store.clear()
    assert not list(folder.iterdir())


@pytest.mark.parametrize("path", sorted(VERSION_1.rglob("*.safetensors")), ids=lambda p: p.stem)
def test_saving_it_again_keeps_every_number_and_byte(path):
    again = tightkv.Cache(**saved_keywords(path)).load(path).to_bytes()
    (metadata, tensors), (metadata_then, tensors_then) = map(take_apart, [again, path.read_bytes()])
    assert metadata == metadata_then | {"version": "2"}
    np.testing.assert_equal(tensors, tensors_then | {"extra": []})


def test_both_versions_make_one_hit(shared_url):
    """The first 132 tokens are in entries of version 1, under the keys that it gave them."""
    old = {file.stem: file.read_bytes() for file in (VERSION_1 / "windowed_store").glob("*.tkv")}
    assert {metadata_of(entry)["version"] for entry in old.values()} == {"1"}
    if isinstance(shared_url, str):
        RedisBackend(shared_url, timeout=5).write(list(old), list(old.values()))
    else:
        shutil.copytree(VERSION_1 / "windowed_store", shared_url)
    cache = windowed_cache()
    store, in_memory = tightkv.PrefixStore(cache, shared_url), tightkv.PrefixStore(cache)
    seq = store.get(range(133))
    assert seq.length() == 132
    attend_both(seq, 260)
    assert store.put(range(260), seq) == in_memory.put(range(260), seq) == 260
    for hit in store.get(range(261)), in_memory.get(range(261)):
        for layer, oldest in enumerate([0, 240]):
            positions, keys, _ = hit.read(layer, 0)
            assert positions.tolist() == list(range(oldest, 260))
            assert error(keys, noise(3 * layer + 1, 260, DIM)[oldest:]) < USUAL_ERROR["int4"]
