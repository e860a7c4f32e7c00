"""What holds for a store in memory, in a directory and in Redis alike."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tightkv
from reference import FORMATS, PAGE, contents, error
from tightkv import PrefixStore, StoreWarning
from toy_model import HEADS, LAYERS, assert_is_prefix, computed, run, states, token_ids, toy_cache

IDS = token_ids(500)


def stocked(url, ids=IDS, **options):
    cache = toy_cache(**options)
    store = PrefixStore(cache, url)
    store.put(ids, computed(cache, ids))
    return cache, store


@pytest.mark.parametrize("format", FORMATS)
def test_a_hit_is_the_longest_prefix_to_within_a_page(url, format, sealing):
    _, store = stocked(url, format=format, **sealing)
    for shared in [0, 3, 64, 68, 69, 300, 500]:
        ids = IDS[:shared] + token_ids(90, seed=1)
        hit = store.get(ids)
        assert shared - PAGE < hit.length() <= shared
        assert_is_prefix(hit, ids, format)


@pytest.mark.parametrize("length", [0, 1, 64, 65, 128])
def test_a_hit_stops_short_of_the_last_token(url, length):
    _, store = stocked(url, sinks=0)
    assert store.get(IDS[:length]).length() == max(length - 1, 0) // PAGE * PAGE


def test_with_exact_a_hit_gives_the_answer_of_a_miss(url):
    cache, store = stocked(url, format="exact")
    ids = IDS[:400] + token_ids(50, seed=1)
    hit = store.get(ids)
    miss = computed(cache, ids[: hit.length()])
    assert np.array_equal(run(hit, ids), run(miss, ids))


def test_the_recent_tokens_of_a_prompt_stay_exact(url):
    _, store = stocked(url)
    _, keys, _ = store.get([*IDS, 7]).read(0, 0)
    assert np.array_equal(keys[-128:], states(IDS, 0)[1, len(keys) - 128 : len(keys), 0])


def test_what_came_before_is_part_of_the_match(url):
    a, b, c = (token_ids(PAGE, seed) for seed in range(3))
    cache, store = stocked(url, a + b, sinks=0)
    store.put(c, computed(cache, c))
    assert [store.get([*ids, 7]).length() for ids in (a + b, c + b, b)] == [128, 64, 0]


def test_salts_never_mix(url):
    cache, store = stocked(url, IDS[:100])
    store.put(IDS, computed(cache, IDS), salt="tenant")
    assert [store.get(IDS, salt=salt).length() for salt in ("", "tenant", "tenanu")] == [68, 452, 0]


def test_nothing_is_found_before_every_layer_is_written(url):
    cache = toy_cache()
    store, seq = PrefixStore(cache, url), cache.sequence()
    seq.append(0, *states(IDS, 0)[1:])
    assert (store.put(IDS, seq), store.get(IDS).length()) == (0, 0)
    seq.append(1, *states(IDS, 1)[1:, :200])
    assert (store.put(IDS, seq), store.get(IDS).length()) == (196, 196)


@pytest.mark.parametrize("format", ["exact", "int4"])
def test_a_replaced_token_never_shows_under_the_old_ids(url, format, sealing):
    cache = toy_cache(format=format, **sealing)
    length = 128 + sealing.get("sinks", 4)
    old, new = IDS[:length], [*IDS[: length - 1], 7]
    store, seq = PrefixStore(cache, url), computed(cache, old)
    store.put(old, seq)
    seq.rollback(1)
    run(seq, new)
    store.put(new, seq)
    for ids in (old, new):
        hit = store.get([*ids, 0])
        assert hit.length() == length
        assert_is_prefix(hit, ids, format)


def test_an_evicted_sequence_is_no_prefix_but_can_be_stored_whole(url):
    cache = toy_cache(policy="h2o")
    store, seq = PrefixStore(cache, url), computed(cache, IDS)
    seq.evict(0.5)
    assert store.put(IDS, seq) == 0
    assert store.put(IDS, seq, whole=True, salt="half") == 500
    assert store.get(IDS, salt="half").length() == 0
    assert store.get(IDS, whole=True).length() == 0
    assert store.get(IDS[:-1], whole=True, salt="half").length() == 0
    assert store.get(IDS, whole=True, salt="half").to_bytes() == seq.to_bytes()
    with pytest.raises(ValueError, match="499 token ids"):
        store.put(IDS[:-1], seq, whole=True)


@pytest.mark.parametrize("window", [(None, 8), (100, None), (128, 128), (70, 300)], ids=str)
@pytest.mark.parametrize("sinks", [(4, 0), (0, 2)], ids=str)
def test_windows_hit_wherever_their_tokens_were_stored(url, window, sinks):
    cache, store = stocked(url, window=window, sinks=sinks)
    hit = store.get([*IDS, 7])
    assert hit.length() > 500 - PAGE
    assert_is_prefix(hit, IDS, "int4", window, sinks)
    assert store.get(IDS[:200]).length() < PAGE

    store.put(IDS, computed(cache, IDS[:200]))
    hit = store.get(IDS[:250])
    assert hit.length() > 200 - PAGE
    run(hit, IDS)
    assert_is_prefix(hit, IDS, "int4", window, sinks)


@given(
    window=st.tuples(*[st.sampled_from([None, 1, 60, 64, 150])] * 2),
    sinks=st.tuples(*[st.sampled_from([0, 4, 70])] * 2),
    recent=st.tuples(*[st.sampled_from([0, 30, 128])] * 2),
    turns=st.lists(st.tuples(st.floats(0, 1), st.integers(1, 200), st.integers(0, 40)), max_size=6),
)
def test_pages_of_different_conversations_fit_together(window, sinks, recent, turns):
    cache = toy_cache(window=window, sinks=sinks, recent=recent)
    store, ids = PrefixStore(cache), IDS[:150]
    for turn, (kept, added, drafted) in enumerate(turns):
        ids = ids[: round(len(ids) * kept**0.25)] + token_ids(added, seed=turn + 1)
        seq = store.get(ids)
        assert_is_prefix(cache.from_bytes(seq.to_bytes()), ids, "int4", window, sinks)
        run(seq, ids + [7] * drafted)
        seq.rollback(drafted)
        ids += token_ids(added % 70 + 1, seed=100)
        run(seq, ids)
        stored = store.put(ids, seq)
        # Drafts move a window on, which may free tokens that the last whole page sees.
        assert stored > len(ids) - PAGE or (drafted and any(window))
        assert_is_prefix(store.get([*ids, 7]), ids, "int4", window, sinks)


def test_a_prefix_is_stored_once(url):
    cache, store = stocked(url)
    before = store.stats().bytes
    store.put(IDS, computed(cache, IDS))
    assert store.stats().bytes == before > 0
    ids = IDS + token_ids(PAGE, seed=1)
    store.put(ids, computed(cache, ids))
    assert before < store.stats().bytes < 1.5 * before


def size_of(url, tokens):
    _, store = stocked(url, IDS[:tokens], sinks=0, recent=0)
    size = store.stats().bytes
    store.clear()
    assert store.stats().bytes == 0
    return size


def test_the_least_recently_used_go_first_and_from_the_tail(url):
    limit = size_of(url, 6 * PAGE)
    cache = toy_cache(sinks=0, recent=0)
    store = PrefixStore(cache, url, max_bytes=limit)
    a, b, c = (token_ids(count * PAGE + 1, seed) for seed, count in enumerate([3, 3, 2]))
    store.put(a, computed(cache, a))
    store.put(b, computed(cache, b))
    store.get(a)
    store.put(c, computed(cache, c))
    assert [store.get(ids).length() // PAGE for ids in (a, b, c)] == [3, 1, 2]
    assert store.stats().bytes == limit


def test_a_full_store_keeps_the_head_and_what_is_pinned(url):
    cache = toy_cache(sinks=0, recent=0)
    store = PrefixStore(cache, url, max_bytes=size_of(url, 5 * PAGE))
    pinned, other = IDS[:129], token_ids(500, seed=1)
    store.put(pinned, computed(cache, pinned))
    assert (store.pin(pinned), store.pin(pinned[:70]), store.pin(other)) == (128, 64, 0)
    with pytest.warns(StoreWarning, match="full, and kept 192 of 448"):
        assert store.put(other, computed(cache, other)) == 192
    store.clear()
    assert (store.get(pinned).length(), store.get(other).length()) == (128, 0)
    store.unpin(pinned)
    store.clear()
    assert store.get(pinned).length() == 64


def test_hits_are_counted(url):
    _, store = stocked(url)
    for ids in (IDS, IDS[:100], IDS[1:]):
        store.get(ids)
    stats = store.stats()
    assert (stats.hits, stats.misses, stats.hit_tokens) == (2, 1, 452 + 68)


@pytest.mark.filterwarnings("ignore::tightkv.StoreWarning")
def test_threads_share_a_store_that_keeps_overflowing(url):
    cache = toy_cache(threads=1)
    store = PrefixStore(cache, url, max_bytes=300_000)

    def converse(seed):
        ids = IDS[:200] + token_ids(150, seed % 5)
        seq = store.get(ids)
        run(seq, ids)
        store.put(ids, seq)
        assert_is_prefix(seq, ids)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(converse, range(16)))
    assert 0 < store.stats().bytes <= 300_000


def test_a_hundred_sequences_share_one_prefix():
    cache, prefix = toy_cache(), token_ids(4096)
    store, k = PrefixStore(cache), states(token_ids(4160), 0)[1]

    def finished(seq, length):
        for layer in range(LAYERS):
            seq.append(layer, k[seq.length(layer) : length], k[seq.length(layer) : length])
        return seq

    with finished(cache.sequence(), 4160):
        separate = 100 * cache.stats().bytes
    store.put(prefix, finished(cache.sequence(), 4096))
    sharing = [finished(store.get(prefix + token_ids(64, i + 1)), 4160) for i in range(100)]
    assert cache.stats().bytes < 0.15 * separate
    assert error(sharing[-1].read(1, 1)[1], k[:, 1]) < 0.13


def test_a_store_in_memory_counts_a_shared_page_once():
    cache = toy_cache(format="exact")
    store, seq = PrefixStore(cache), cache.sequence()
    for length in range(100, 501, 100):
        run(seq, IDS[:length])
        store.put(IDS[:length], seq)
        store.put(IDS[:length], seq, whole=True)
    seq.close()
    assert cache.stats().bytes < store.stats().bytes < 1.2 * cache.stats().bytes


def test_a_store_in_memory_gives_its_pages_back_and_hits_outlive_it():
    cache, store = stocked(None)
    hit = store.get(IDS)
    before = contents(hit, LAYERS, HEADS)
    del store
    assert contents(hit, LAYERS, HEADS) == before
    hit.close()
    assert cache.stats().bytes == 0


def test_a_store_in_memory_stays_within_the_caches_max_bytes():
    probe = toy_cache()
    with computed(probe, IDS):
        cache = toy_cache(max_bytes=probe.stats().bytes)
    seq = computed(cache, IDS)
    with pytest.warns(StoreWarning, match="max_bytes"):
        assert PrefixStore(cache).put(IDS, seq) == 324


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda store, seq: store.get([[1, 2]]), ValueError, "token_ids has shape"),
        (lambda store, seq: store.get([1.5]), TypeError, "token_ids has dtype"),
        (lambda store, seq: store.get([1], salt=b"x"), TypeError, "salt"),
        (lambda store, seq: store.put([1], None), TypeError, "seq is a NoneType"),
        (lambda store, seq: store.put([1], seq), ValueError, "another cache"),
        (lambda *_: PrefixStore(None), TypeError, "cache"),
        (lambda *_: PrefixStore(toy_cache(), ""), ValueError, "url is empty"),
        (lambda *_: PrefixStore(toy_cache(), "s3://bucket"), ValueError, "s3:/"),
        (lambda *_: PrefixStore(toy_cache(), max_bytes=-1), ValueError, "max_bytes"),
        (lambda *_: PrefixStore(toy_cache(), timeout=float("nan")), ValueError, "timeout"),
    ],
)
def test_bad_input_is_refused(call, kind, message):
    with pytest.raises(kind, match=message):
        call(PrefixStore(toy_cache()), tightkv.Cache(1, 1, 8).sequence())
