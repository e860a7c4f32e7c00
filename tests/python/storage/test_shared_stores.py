"""Stores outside the process: who may share them, and what happens when they fail."""

import os
import signal
import socket
import stat
import subprocess
import sys
import threading
import traceback
from pathlib import Path

import pytest

import redis_server
import tightkv
from tightkv import PrefixStore, StoreWarning
from toy_model import assert_is_prefix, computed, token_ids, toy_cache

IDS = token_ids(300)


def stocked(url, **options):
    cache = toy_cache(**options)
    store = PrefixStore(cache, url)
    assert store.put(IDS, computed(cache, IDS)) == 260
    return cache, store


def test_an_empty_identity_is_refused(shared_url):
    with pytest.raises(ValueError, match="identity"):
        PrefixStore(toy_cache(identity=""), shared_url)


@pytest.mark.parametrize(
    "change",
    [{"identity": "tox"}, {"format": "int3"}, {"dtype": "float32"}, {"rope": tightkv.Rope([1])}],
    ids=lambda change: next(iter(change)),
)
def test_other_caches_match_nothing(shared_url, change):
    stocked(shared_url)
    assert PrefixStore(toy_cache(), shared_url).get(IDS).length() == 260
    assert PrefixStore(toy_cache(**change), shared_url).get(IDS).length() == 0


def test_identity_and_salt_do_not_run_together(shared_url):
    cache = toy_cache(identity="ab")
    PrefixStore(cache, shared_url).put(IDS, computed(cache, IDS), salt="c")
    assert PrefixStore(toy_cache(identity="a"), shared_url).get(IDS, salt="bc").length() == 0


def test_machines_that_round_rope_differently_share_entries(tmp_path):
    stocked(tmp_path, rope=tightkv.Rope([0.1]))
    other = toy_cache(rope=tightkv.Rope([0.10000001]))
    assert PrefixStore(other, tmp_path).get(IDS).length() == 260


_CONVERSE = """
import sys, warnings, tightkv
from toy_model import *
warnings.simplefilter("error")
warnings.filterwarnings("ignore", ".*it is full")
cache = toy_cache(threads=1)
store = tightkv.PrefixStore(cache, sys.argv[1], max_bytes=400_000, timeout=60)
for turn in range(12):
    ids = token_ids(200) + token_ids(150, turn % 4 + 1)
    seq = store.get(ids)
    assert_is_prefix(seq, ids)
    run(seq, ids)
    store.put(ids, seq)
"""


def test_processes_use_one_store_at_once(shared_url):
    command = [sys.executable, "-c", _CONVERSE, str(shared_url)]
    processes = [subprocess.Popen(command, cwd=Path(__file__).parents[1]) for _ in range(3)]
    assert [process.wait() for process in processes] == [0, 0, 0]
    store = PrefixStore(toy_cache(), shared_url)
    assert store.get(token_ids(200)).length() == 196
    assert store.stats().bytes <= 400_000


def _flip(path, other):
    data = bytearray(path.read_bytes())
    data[-100] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "flipped": _flip,
    "cut": lambda path, other: path.write_bytes(path.read_bytes()[:500]),
    "swapped": lambda path, other: path.write_bytes(other.read_bytes()),
    "pipe": lambda path, other: (path.unlink(), os.mkfifo(path)),
    "folder": lambda path, other: (path.unlink(), path.mkdir()),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_a_shorter_hit_until_it_is_stored_again(tmp_path, damage):
    cache, store = stocked(tmp_path, recent=0)
    head_first = sorted(tmp_path.glob("*.tkv"), key=lambda path: -path.stat().st_mtime_ns)
    DAMAGE[damage](head_first[2], head_first[3])
    with pytest.warns(StoreWarning, match="unusable"):
        hit = store.get(IDS)
    assert hit.length() == 68
    assert_is_prefix(hit, IDS)
    store.put(IDS, computed(cache, IDS))
    assert store.get(IDS).length() == 260


def test_a_directory_is_private_and_foreign_files_are_left_alone(tmp_path):
    folder = tmp_path / "new" / "store"
    _, store = stocked(folder)
    store.pin(IDS[:100])
    modes = {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {0o700, 0o600}
    (folder / "notes.tkv").write_text("mine")
    (folder / ".tightkv-unfinished-1").write_text("of a writer that was killed")
    store.unpin(IDS[:100])
    store.clear()
    assert [path.name for path in folder.iterdir()] == ["notes.tkv"]


def assert_only_warns(url, message, **options):
    cache = toy_cache()
    store = PrefixStore(cache, url, **options)
    with pytest.warns(StoreWarning, match=message) as warned:
        results = store.put(IDS, computed(cache, IDS)), store.get(IDS).length(), store.pin(IDS)
    assert (results, len(warned), cache.stats().bytes) == ((0, 0, 0), 3, 0)
    assert not any("sesame" in str(warning.message) for warning in warned)


def test_a_directory_that_cannot_be_one_is_a_miss(tmp_path):
    (tmp_path / "file").touch()
    assert_only_warns(tmp_path / "file", "Not a directory")


def test_a_directory_that_is_too_slow_is_a_miss(tmp_path):
    stocked(tmp_path)
    with pytest.warns(StoreWarning, match="timeout"):
        assert PrefixStore(toy_cache(), tmp_path, timeout=1e-9).get(IDS).length() == 0


def test_damaged_and_vanished_redis_entries_are_misses(server, client):
    cache, store = stocked(server.url, recent=0)
    head_first = [b"tightkv:entry:" + key for key in client.zrevrange("tightkv:used", 0, -1)]
    client.delete(head_first[3])
    assert store.get(IDS).length() == 132
    client.setrange(head_first[2], 2000, b"damage")
    with pytest.warns(StoreWarning, match="checksum"):
        assert store.get(IDS).length() == 68
    store.put(IDS, computed(cache, IDS))
    assert_is_prefix(store.get(IDS), IDS)
    assert store.stats().bytes == sum(map(client.strlen, head_first))


def test_reads_from_redis_are_pipelined(server, client):
    cache, ids = toy_cache(), token_ids(64 * 40)
    store = PrefixStore(cache, server.url.replace("redis:", "valkey:"))
    store.put(ids, computed(cache, ids))
    client.config_resetstat()
    assert store.get(ids).length() == 64 * 39 + 4
    assert client.info("commandstats")["cmdstat_mget"]["calls"] == 3


def test_a_full_redis_is_a_miss(server, client):
    cache = toy_cache()
    client.config_set("maxmemory", 1)
    try:
        with pytest.warns(StoreWarning, match="maxmemory"):
            assert PrefixStore(cache, server.url).put(IDS, computed(cache, IDS)) == 0
    finally:
        client.config_set("maxmemory", 0)


def test_a_wrong_password_is_a_miss_and_is_not_printed(server):
    assert_only_warns(server.url.replace("open-", "shut-"), f"127.0.0.1:{server.port}")


def test_a_redis_that_hangs_or_is_down_is_a_miss(server):
    with redis_server.running() as own:
        own.process.send_signal(signal.SIGSTOP)
        assert_only_warns(own.url, "(?i)timeout", timeout=0.1)
    assert_only_warns(own.url, "refused")


def test_a_reply_that_trickles_in_is_given_up_on():
    pytest.importorskip("redis")
    over = threading.Event()

    def trickle():
        with listener.accept()[0] as connection:
            connection.sendall(b"$1000000\r\n")
            while not over.wait(0.01):
                connection.sendall(b"x")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=trickle)
        thread.start()
        try:
            url = f"redis://127.0.0.1:{listener.getsockname()[1]}"
            assert_only_warns(url, "(?i)timeout", timeout=0.3)
        finally:
            over.set()
            thread.join()


@pytest.mark.parametrize(
    "url",
    [
        "redis://:sesame/x@127.0.0.1",
        "redis://:1#sesame@127.0.0.1",
        "redis://user:sesame",
        "redis://:sesame@[::1",
        "reddis://:sesame@127.0.0.1",
        Path("redis://:sesame@127.0.0.1"),
    ],
)
def test_a_malformed_url_is_refused_without_its_password(url):
    pytest.importorskip("redis")
    with pytest.raises(ValueError, match="redis://") as refusal:
        PrefixStore(toy_cache(), url)
    assert "sesame" not in "".join(traceback.format_exception(refusal.value))
