"""Pages that leave memory. The C++ tests put them through random calls."""

import os
import resource
import shutil

import numpy as np
import pytest

import tightkv
from page_files import DAMAGE, page_files
from reference import contents, error, expected_step, make_cache, qkv
from systems import linux_only

TOKENS = 40_000
K, V = qkv(TOKENS)[1:]
STEP = qkv(1, heads=2, seed=1)
QUESTION = qkv(20, heads=2, seed=2)


def cache_in(folder, **options):
    options = {"format": "int4", "policy": "keydiff", "identity": "a", **options}
    return make_cache(working_set=0.1, page_folder=folder, **options)


def filled(cache):
    seq = cache.sequence()
    seq.append(0, K, V)
    return seq


def test_only_the_working_set_stays_in_memory_and_nothing_is_lost(tmp_path):
    plain, filing = cache_in(None), cache_in(tmp_path / "new")
    expected, seq = filled(plain), filled(filing)
    for call in [QUESTION, *[STEP] * 40]:
        assert error(seq.attend(0, *call), expected.attend(0, *call)) < 0.02
        assert filing.stats().bytes < 0.25 * plain.stats().bytes
    assert seq.to_bytes() == expected.to_bytes()
    assert not os.listdir(tmp_path / "new")


def test_a_context_may_pass_max_bytes_however_it_arrives(tmp_path):
    plain = cache_in(None)
    expected = filled(plain)
    tightkv.PrefixStore(plain, tmp_path).put(range(TOKENS), expected)
    cache = cache_in(tmp_path, max_bytes=plain.stats().bytes // 2)
    assert contents(filled(cache)) == contents(expected)
    assert contents(cache.from_bytes(expected.to_bytes())) == contents(expected)
    hits = [tightkv.PrefixStore(own, tmp_path).get(range(TOKENS)) for own in (cache, plain)]
    assert hits[0].length() > TOKENS - 64
    assert contents(hits[0]) == contents(hits[1])


def test_a_hit_outlives_its_store(tmp_path):
    cache = cache_in(tmp_path / "store")
    store = tightkv.PrefixStore(cache, tmp_path / "store")
    store.put(range(TOKENS), filled(cache))
    seq = store.get(range(TOKENS))
    seq.append(0, K[seq.length() :], V[seq.length() :])
    shutil.rmtree(tmp_path / "store")
    expected = expected_step(filled(cache_in(None)), 0, *QUESTION)[0]
    assert error(seq.attend(0, *QUESTION), expected) < 0.02


@linux_only
def test_the_disk_is_given_back(tmp_path):
    cache = cache_in(tmp_path)
    seq = filled(cache)
    [file] = page_files(tmp_path)
    size = file.stat().st_size
    assert size > 2_000_000
    for _ in range(5):
        seq.truncate(5000)
        seq.append(0, K[5000:], V[5000:])
    assert file.stat().st_size < 1.1 * size
    seq.close()
    assert file.stat().st_size == 0


@pytest.mark.parametrize("fault", DAMAGE)
@linux_only
def test_damage_fails_the_call_and_spares_the_cache(tmp_path, fault):
    cache = cache_in(tmp_path, threads=2)
    seq = filled(cache)
    DAMAGE[fault](*page_files(tmp_path))
    before = cache.stats().bytes
    for call in lambda: seq.attend(0, *STEP), lambda: seq.read(0, 0), seq.to_bytes:
        with pytest.raises(tightkv.SnapshotError, match=f"is {fault}; .* read the text again"):
            call()
    with pytest.raises(tightkv.SnapshotError):
        seq.evict(0.5)
    assert (seq.length(), cache.stats().bytes) == (TOKENS, before)
    seq.close()
    assert contents(filled(cache)) == contents(filled(cache_in(None)))


def test_pages_stay_in_memory_while_the_disk_is_full(tmp_path):
    cache = cache_in(tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        seq = filled(cache)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(seq) == contents(filled(cache_in(None)))
    crowded = cache.stats().bytes
    seq.attend(0, *QUESTION)
    assert cache.stats().bytes < crowded / 3


def test_a_forked_child_leaves_the_file_as_it_is(tmp_path):
    seq = filled(cache_in(tmp_path, threads=1))
    before = contents(seq)
    if (child := os.fork()) == 0:
        seq.truncate(0)
        seq.append(0, np.flip(K, 0), V)
        seq.close()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert contents(seq) == before


def test_it_needs_a_working_set_and_a_folder(tmp_path):
    with pytest.raises(ValueError, match="pass working_set too"):
        make_cache(page_folder=tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        cache_in(tmp_path / "file")
