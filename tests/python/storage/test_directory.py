"""The index of a store in a directory follows the files, whatever happens to either."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tightkv import PrefixStore
from toy_model import computed, token_ids, toy_cache

CACHE = toy_cache(recent=0, sinks=0)
# They share their first pages in pairs.
PROMPTS = [token_ids(64, seed // 2) + token_ids(129, 100 + seed) for seed in range(8)]
SEQUENCES = [computed(CACHE, ids) for ids in PROMPTS]


def held(folder):
    return sum(path.stat().st_size for path in folder.glob("*.tkv"))


def filled(folder, count, **options):
    store = PrefixStore(CACHE, folder, **options)
    for ids, seq in zip(PROMPTS[:count], SEQUENCES, strict=False):
        store.put(ids, seq)
    return store


@pytest.fixture(scope="module")
def page_bytes(tmp_path_factory):
    return filled(tmp_path_factory.mktemp("store"), 1).stats().bytes // 3


@pytest.mark.filterwarnings("ignore:.*it is full")
@given(st.lists(st.tuples(st.sampled_from(["put", "get", "pin", "unpin"]), st.integers(0, 7))))
def test_the_index_drops_what_a_survey_would(tmp_path_factory, page_bytes, calls):
    indexed, surveyed = tmp_path_factory.mktemp("indexed"), tmp_path_factory.mktemp("surveyed")
    stores = [filled(folder, 4, max_bytes=8 * page_bytes) for folder in (indexed, surveyed)]
    for name, i in calls:
        shutil.rmtree(surveyed / ".tightkv-index", ignore_errors=True)
        for store in stores:
            getattr(store, name)(PROMPTS[i], *SEQUENCES[i : i + (name == "put")])
        assert {f.name for f in indexed.glob("*.tkv")} == {f.name for f in surveyed.glob("*.tkv")}
    assert stores[0].stats().bytes == held(indexed)


def test_calls_make_no_survey(tmp_path, page_bytes):
    """A survey would write a new index."""
    store = filled(tmp_path, 2, max_bytes=8 * page_bytes)
    with open(tmp_path / ".tightkv-index" / "index.sqlite") as index:
        store.pin(PROMPTS[0])
        filled(tmp_path, 8, max_bytes=8 * page_bytes).get(PROMPTS[7])
        store.unpin(PROMPTS[0])
        assert store.stats().bytes == held(tmp_path) == 8 * page_bytes
        assert os.fstat(index.fileno()).st_nlink == 1


def test_the_index_does_not_grow_with_the_calls(tmp_path):
    store = filled(tmp_path, 1)
    for _ in range(1000):
        store.get(PROMPTS[0])
    assert (tmp_path / ".tightkv-index" / "index.sqlite").stat().st_size <= 16384
    assert store.stats().bytes == held(tmp_path)


def _touch_all(folder):
    for path in folder.glob("*.tkv"):
        os.utime(path, (0, path.stat().st_mtime + 0.001))


MEDDLING = {
    "an entry removed": lambda folder: next(folder.glob("*.tkv")).unlink(),
    "an entry added": lambda folder: (folder / f"{'0' * 32}.tkv").write_bytes(bytes(50_000)),
    "entries touched": _touch_all,
    "the index cut": lambda folder: os.truncate(folder / ".tightkv-index" / "index.sqlite", 70),
    "the index emptied": lambda folder: os.truncate(folder / ".tightkv-index" / "index.sqlite", 0),
    "the index removed": lambda folder: shutil.rmtree(folder / ".tightkv-index"),
}


@pytest.mark.parametrize("meddling", MEDDLING)
def test_the_limit_holds_after_another_program_has_been_there(tmp_path, page_bytes, meddling):
    filled(tmp_path, 6)
    MEDDLING[meddling](tmp_path)
    store = PrefixStore(CACHE, tmp_path, max_bytes=2 * page_bytes + page_bytes // 2)
    store.unpin(PROMPTS[0])
    assert store.stats().bytes == held(tmp_path) <= 2.5 * page_bytes


def test_a_put_that_adds_nothing_still_trims(tmp_path, page_bytes):
    filled(tmp_path, 8)
    filled(tmp_path, 1, max_bytes=3 * page_bytes)
    assert held(tmp_path) == 3 * page_bytes


_CLEAR = """
import sys, tightkv
from toy_model import toy_cache
store = tightkv.PrefixStore(toy_cache(), sys.argv[1], timeout=60)
print(flush=True)
while True:
    store.clear()
"""


def test_clearing_never_fails_a_live_writer(tmp_path):
    command = [sys.executable, "-c", _CLEAR, tmp_path]
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            for _ in range(500):
                SEQUENCES[0].save(tmp_path / "chat")
            assert other.poll() is None
        finally:
            other.kill()
    assert CACHE.load(tmp_path / "chat").length() == len(PROMPTS[0])


def test_a_process_that_holds_the_lock_costs_a_warning_and_no_hit(tmp_path):
    fcntl = pytest.importorskip("fcntl")
    store = filled(tmp_path, 1, timeout=2)
    directory = os.open(tmp_path, os.O_RDONLY)
    fcntl.flock(directory, fcntl.LOCK_EX)
    with pytest.warns(RuntimeWarning, match="timeout"):
        assert store.get(PROMPTS[0]).length() == 192
    os.close(directory)
