"""Servers that evict, fill, restart and fail."""

import shutil
import subprocess
import warnings

import numpy as np
import pytest

import redis_server
import tightkv
from tightkv import PrefixStore, StoreWarning
from toy_model import assert_is_prefix, computed, token_ids, toy_cache

pytestmark = pytest.mark.usefixtures("needs_redis")

KINDS = ["lru", "lfu", "random"]
VOLATILE = [f"volatile-{kind}" for kind in [*KINDS, "ttl"]]
ALL_KEYS = [f"allkeys-{kind}" for kind in KINDS]
CACHE = toy_cache(recent=0, sinks=0)


def prompt(seed):
    return token_ids(8 * 64 + 1, seed)


def put(store, seed):
    """Returns how many tokens are then found, all of which are right. Warnings are allowed."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", StoreWarning)
        store.put(prompt(seed), computed(CACHE, prompt(seed)))
        hit = store.get(prompt(seed))
    assert_is_prefix(hit, prompt(seed))
    return hit.length()


def limit_memory(nodes, policy, room=1_500_000):
    for node in nodes:
        most = node.call("INFO", "memory")["used_memory"] + room // len(nodes) + 300_000
        node.call("CONFIG", "SET", "maxmemory", most, "maxmemory-policy", policy)


def held(nodes):
    names = [(node, name) for node in nodes for name in node.call("KEYS", "tightkv:entry:*")]
    return sum(node.call("STRLEN", name) for node, name in names)


@pytest.mark.parametrize("policy", ["noeviction", *VOLATILE, *ALL_KEYS])
def test_a_full_server_goes_on_storing(nodes, policy):
    store = PrefixStore(CACHE, nodes[0].url)
    put(store, 0)
    one_prompt = held(nodes)
    assert store.pin(prompt(0)) == 512
    limit_memory(nodes, policy)
    lengths = [put(store, seed) for seed in range(1, 60)]
    assert held(nodes) < 40 * one_prompt
    # A server may evict what was only just stored, but room that we make ourselves never is.
    assert min(lengths) == 512 if policy == "noeviction" else max(lengths[-20:]) > 0
    if policy not in ALL_KEYS:
        assert store.get(prompt(0)).length() == 512
    for node in nodes:
        node.call("CONFIG", "SET", "maxmemory", 0)
    assert store.stats().bytes == held(nodes) > 0


@pytest.mark.parametrize("policy", ALL_KEYS)
def test_storing_resumes_after_another_client_has_pushed_everything_out(server, client, policy):
    store = PrefixStore(CACHE, server.url, max_bytes=1_000_000)
    assert [put(store, seed) for seed in range(12)] == [512] * 12
    limit_memory([server], policy)
    for i in range(2000):
        client.set(f"theirs:{i}", bytes(20_000))
    client.delete(*client.keys("theirs:*"))
    assert [put(store, seed) for seed in range(12, 30)] == [512] * 18
    assert store.stats().bytes == held([server]) <= 1_000_000


@pytest.mark.parametrize("lost", ["used", "sizes", "pins", "pin-counts", "counters"])
def test_any_part_of_the_index_may_be_evicted(server, client, lost):
    store = PrefixStore(CACHE, server.url, max_bytes=600_000)
    assert [put(store, seed) for seed in range(3)] == [512] * 3
    store.pin(prompt(0))
    assert client.delete(f"tightkv:{lost}")
    assert [put(store, seed) for seed in range(3, 15)] == [512] * 12
    assert store.stats().bytes == held([server]) <= 600_000
    store.clear()
    assert store.get(prompt(0)).length() == (0 if lost == "pins" else 512)


def test_the_index_does_not_outgrow_what_the_server_keeps(server, client):
    store = PrefixStore(CACHE, server.url)
    limit_memory([server], "volatile-lru")
    for seed in range(150):
        put(store, seed)
    assert client.hlen("tightkv:sizes") < 2 * len(client.keys("tightkv:entry:*"))


def test_room_is_made_from_our_own_entries_alone(server, client):
    client.set("theirs", bytes(500_000))
    limit_memory([server], "noeviction")
    store, long = PrefixStore(CACHE, server.url), token_ids(64 * 400, seed=1)
    put(store, 0)
    with pytest.warns(StoreWarning, match="maxmemory"):
        kept = store.put(long, computed(CACHE, long))
    assert 64 * 16 <= kept == store.get(long).length() < len(long)
    assert (store.get(prompt(0)).length(), client.strlen("theirs")) == (0, 500_000)


def test_an_entry_above_the_longest_string_is_split(nodes):
    for node in nodes:
        node.call("CONFIG", "SET", "proto-max-bulk-len", "1mb")
    cache = tightkv.Cache(1, 8, 128, format="exact", identity="wide")
    seq, ids = cache.sequence(), list(range(900))
    seq.append(0, *np.random.default_rng(0).standard_normal((2, 900, 8, 128), np.float32))
    store = PrefixStore(cache, nodes[0].url)
    assert store.put(ids, seq, whole=True) == 900
    assert store.get(ids, whole=True).to_bytes() == seq.to_bytes()
    size = store.stats().bytes
    for node in nodes:
        for name in node.call("KEYS", "*counters"):
            node.call("DEL", name)
    assert store.stats().bytes == size > 3_000_000
    store.clear()
    assert not any(node.call("KEYS", "*entry*") for node in nodes)


def test_the_first_releases_index_and_pins_are_taken_over(server, client):
    store = PrefixStore(CACHE, server.url)
    assert [put(store, seed) for seed in range(3)] == [512] * 3
    store.pin(prompt(0))
    # That release had no lifetimes and no counts, and kept pinned keys among the used.
    for key in client.hkeys("tightkv:sizes"):
        client.persist(b"tightkv:entry:" + key)
        client.zadd("tightkv:used", {key: 1}, nx=True)
    client.delete("tightkv:pin-counts")
    client.hdel("tightkv:counters", "lengths", "scan", "sample")

    store = PrefixStore(CACHE, server.url, max_bytes=held([server]))
    assert put(store, 3) == 512
    assert [store.get(prompt(seed)).length() for seed in range(3)] == [512, 0, 512]


def test_storing_resumes_after_a_restart():
    with redis_server.running() as server:
        store = PrefixStore(CACHE, server.url)
        assert put(store, 0) == 512
        server.kill()
        with pytest.warns(StoreWarning, match="refused"):
            assert store.get(prompt(0)).length() == 0
        server.start()
        assert (store.get(prompt(0)).length(), put(store, 0)) == (0, 512)
        assert store.stats().bytes == held([server])


def test_a_cluster_spreads_the_entries(cluster):
    store = PrefixStore(CACHE, cluster[0].url)
    assert [put(store, seed) for seed in range(10)] == [512] * 10
    assert min(held([node]) for node in cluster) > store.stats().bytes / 6
    assert PrefixStore(CACHE, cluster[2].url).get(prompt(3)).length() == 512


def test_storing_resumes_when_a_lost_node_is_back():
    with redis_server.cluster() as nodes:
        store = PrefixStore(CACHE, nodes[0].url)
        for seed, node in enumerate(nodes):
            assert put(store, seed) == 512
            node.kill()
            with pytest.warns(StoreWarning, match="Redis at 127.0.0.1"):
                assert store.get(token_ids(64 * 50)).length() == 0
            assert put(store, 10) < 512
            node.start()
            redis_server.wait_for_cluster(nodes)
            assert put(store, seed) == 512
            assert store.stats().bytes == held(nodes)


def test_a_replica_takes_over_from_the_node_in_the_url():
    with redis_server.cluster(replicas=1) as nodes:
        store = PrefixStore(CACHE, nodes[0].url)
        assert put(store, 0) == 512
        redis_server.wait_until(lambda: nodes[3].call("DBSIZE") == nodes[0].call("DBSIZE"))
        nodes[0].kill()
        redis_server.wait_until(lambda: put(store, 1) == 512)
        assert store.get(prompt(0)).length() == 512


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
def test_tls_checks_the_name_of_the_host(tmp_path):
    certificate, key, port = tmp_path / "certificate", tmp_path / "key", redis_server.free_port()
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    request += ["-addext", "subjectAltName=DNS:localhost", "-out", certificate, "-keyout", key]
    subprocess.run(request, check=True, capture_output=True)
    options = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key]
    with redis_server.running(*options, "--tls-auth-clients", "no"):
        url = f"rediss://:{redis_server.PASSWORD}@{{}}:{port}?ssl_ca_certs={certificate}"
        assert put(PrefixStore(CACHE, url.format("localhost")), 0) == 512
        with pytest.warns(StoreWarning, match="mismatch"):
            assert PrefixStore(CACHE, url.format("127.0.0.1")).get(prompt(0)).length() == 0


def test_a_sharded_server_that_refuses_cluster_commands_still_stores():
    """As a proxy in front of a cluster does."""
    with redis_server.cluster(1) as [node]:
        node.call("ACL", "SETUSER", "default", "-cluster")
        store = PrefixStore(CACHE, node.url)
        assert store.put(prompt(0), computed(CACHE, prompt(0))) == 512
        assert store.get(prompt(0)).length() == 512
        assert store.stats().bytes == held([node])
        store.clear()
        assert held([node]) == 0
