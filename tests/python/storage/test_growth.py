"""What a file leaves out has its default, and what a newer release adds is refused by name."""

import json

import numpy as np
import pytest

import tightkv
from reference import contents, make_cache, qkv
from snapshot_files import metadata_of, put_together, take_apart
from tightkv import PrefixStore, SnapshotError, StoreWarning
from tightkv._snapshot_settings import saved_keywords
from toy_model import computed, token_ids, toy_cache

OPTIONS = {"policy": "knorm", "rope": tightkv.Rope([1.0])}


def filled(cache):
    seq = cache.sequence()
    seq.append(0, *qkv(300)[1:])
    return seq


def with_settings(snapshot, edit):
    metadata, tensors = take_apart(snapshot)
    settings = json.loads(metadata["settings"])
    edit(settings)
    return put_together(metadata | {"settings": json.dumps(settings)}, tensors)


def with_metadata(snapshot, **more):
    metadata, tensors = take_apart(snapshot)
    return put_together(metadata | more, tensors)


def with_column(snapshot, table, name):
    metadata, tensors = take_apart(snapshot)
    tensors[table][name] = next(iter(tensors[table].values()))
    return put_together(metadata, tensors)


def with_tensor(snapshot, name):
    metadata, tensors = take_apart(snapshot)
    return put_together(metadata, {name: np.arange(3, dtype=np.int64)} | tensors)


NEWER = {
    'version "3"': lambda file: with_metadata(file, version="3"),
    'metadata "colour"': lambda file: with_metadata(file, colour="red"),
    'tensor "colour"': lambda file: with_tensor(file, "colour"),
    'column "depth"': lambda file: with_column(file, "layers", "depth"),
    'column "weight"': lambda file: with_column(file, "lanes", "weight"),
    'column "colour"': lambda file: with_column(file, "pages", "colour"),
    'setting "colour"': lambda file: with_settings(file, lambda s: s.update(colour=None)),
    'setting "policy.x"': lambda file: with_settings(file, lambda s: s["policy"].update(x=None)),
    'setting "rope.x"': lambda file: with_settings(file, lambda s: s["rope"].update(x=None)),
}


@pytest.mark.parametrize("addition", NEWER)
def test_what_a_newer_release_adds_is_named_and_changes_nothing(addition, tmp_path):
    cache = make_cache(**OPTIONS)
    seq = filled(cache)
    (tmp_path / "a").write_bytes(NEWER[addition](seq.to_bytes()))
    before = cache.stats().bytes, cache.stats().sequences
    with pytest.raises(SnapshotError, match=f"{addition}.*upgrade tightkv") as refusal:
        cache.load(tmp_path / "a")
    assert "damaged" not in str(refusal.value)
    assert (cache.stats().bytes, cache.stats().sequences) == before


@pytest.mark.parametrize("addition", [name for name in NEWER if "policy" not in name])
def test_a_store_leaves_a_newer_entry_alone(addition, tmp_path):
    cache, ids = toy_cache(recent=0, **OPTIONS), token_ids(200)
    store = PrefixStore(cache, tmp_path)
    store.put(ids, computed(cache, ids))
    third = sorted(tmp_path.glob("*.tkv"), key=lambda path: -path.stat().st_mtime_ns)[2]
    third.write_bytes(newer := NEWER[addition](third.read_bytes()))
    with pytest.warns(StoreWarning, match=f"left alone.*{addition}"):
        assert store.get(ids).length() == 68
    store.put(ids, computed(cache, ids))
    assert third.read_bytes() == newer


@pytest.mark.parametrize("name", [b"shift_sinks", b"capacity", b"protected", b"settings"])
def test_a_name_that_was_damaged_is_not_taken_for_a_newer_one(name):
    snapshot = filled(make_cache()).to_bytes().replace(name, name.upper(), 1)
    with pytest.raises(SnapshotError, match=r"damaged.*checksum"):
        make_cache().from_bytes(snapshot)


def test_an_unknown_name_cannot_drive_the_terminal():
    snapshot = with_tensor(filled(make_cache()).to_bytes(), "\x1b[2Jé" * 100)
    with pytest.raises(SnapshotError, match=r"^[ -~]{0,250}$"):
        make_cache().from_bytes(snapshot)


@pytest.mark.parametrize(
    ("name", "other"),
    [("recent", 64), ("budget", 500), ("policy", "knorm"), ("identity", "a"), ("window", 9)],
)
def test_an_absent_setting_has_the_default_that_it_had(name, other, tmp_path):
    seq = filled(make_cache())
    seq.save(tmp_path / "whole")
    (tmp_path / "a").write_bytes(with_settings(seq.to_bytes(), lambda s: s.pop(name)))
    assert contents(make_cache().load(tmp_path / "a")) == contents(seq)
    assert saved_keywords(tmp_path / "a") == saved_keywords(tmp_path / "whole")
    with pytest.raises(SnapshotError, match=f"{name} is .* there and .* here"):
        make_cache(**{name: other}).load(tmp_path / "a")


def test_a_column_is_written_only_when_it_says_something():
    seq = filled(make_cache())
    assert "listed" not in metadata_of(seq.to_bytes())["pages"].split()
    seq.retain(0, 0, range(0, 300, 2))
    assert "listed" in metadata_of(seq.to_bytes())["pages"].split()


def test_columns_are_found_by_name():
    seq = filled(make_cache())
    metadata, tensors = take_apart(seq.to_bytes())
    tensors["pages"] = dict(reversed(tensors["pages"].items()))
    assert make_cache().from_bytes(put_together(metadata, tensors)).to_bytes() == seq.to_bytes()
