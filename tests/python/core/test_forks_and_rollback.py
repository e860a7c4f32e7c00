import numpy as np
import pytest

from reference import FORMATS, assert_sees, contents, error, expected_step, make_cache, probe, qkv


def filled(cache, tokens, seed=0):
    seq = cache.sequence()
    seq.attend(0, *qkv(tokens, seed=seed))
    return seq


def test_forking_and_swapping_never_drift(sealing):
    cache = make_cache(format="int4", **sealing)
    a, b = filled(cache, 400, 1), filled(cache, 400, 2)
    start = contents(a), contents(b), cache.stats().bytes
    for _ in range(1000):
        a, b = b.fork(), a.fork()
    assert (contents(a), contents(b), cache.stats().bytes) == start


@pytest.mark.parametrize("format", FORMATS)
def test_forks_share_pages_and_grow_apart(format, sealing):
    cache = make_cache(format=format, **sealing)
    parent = filled(cache, 2000)
    alone, before = cache.stats().bytes, contents(parent)
    child = parent.fork()
    assert cache.stats().bytes == alone
    child.rollback(10)
    child.attend(0, *qkv(30, seed=1))
    assert contents(parent) == before
    own = contents(child)
    parent.attend(0, *qkv(30, seed=2))
    assert contents(child) == own
    assert cache.stats().bytes < 1.75 * alone


def test_rollback_works_after_the_window_has_moved(sealing):
    seq = make_cache(layers=2, window=[8, None], **sealing).sequence()
    for layer in range(2):
        seq.append(layer, *probe(0, 20)[1:])
        seq.append(layer, *probe(20, 24)[1:])
    seq.rollback(3)
    assert_sees(seq.attend(0, *probe(21, 22))[0, 0], range(14, 22))
    assert_sees(seq.attend(1, *probe(21, 22))[0, 0], range(22))


@pytest.mark.parametrize("length", range(250, 330, 7))
def test_going_back_64_tokens_always_works(length, sealing):
    seq = make_cache(window=8, **sealing).sequence()
    seq.append(0, *probe(0, length)[1:])
    seq.rollback(30)
    seq.truncate(length - 64)
    assert seq.read(0, 0)[0].tolist() == list(range(length - 72, length - 64))


def test_a_rollback_to_freed_tokens_changes_no_layer(sealing):
    cache = make_cache(layers=2, window=[None, 8], **sealing)
    seq = cache.sequence()
    for layer in range(2):
        seq.append(layer, *probe(0, 500)[1:])
    before = contents(seq, layers=2), cache.stats().bytes
    with pytest.raises(ValueError, match=r"length 200.*window of layer 1.*go back to 392"):
        seq.rollback(300)
    assert (contents(seq, layers=2), cache.stats().bytes) == before
    seq.truncate(392)
    seq.truncate(0)
    assert cache.stats().bytes == 0
    assert_sees(seq.attend(1, *probe(0, 3))[2, 0], range(3))


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("format", FORMATS)
def test_cutting_into_a_sealed_page_keeps_the_rest_of_it(format):
    seq = filled(make_cache(format=format, recent=0), 400)
    keys = seq.read(0, 0)[1]
    seq.truncate(150)
    assert np.array_equal(seq.read(0, 0)[1], keys[:150])
    for seed in (1, 2):
        step = qkv(100, seed=seed)
        expected, _ = expected_step(seq, 0, *step)
        assert error(seq.attend(0, *step), expected) < 0.02


def test_truncate_cuts_only_longer_layers():
    seq = make_cache(layers=3).sequence()
    for layer, tokens in [(2, 30), (0, 10)]:
        seq.append(layer, *qkv(tokens)[1:])
    seq.rollback(5)
    assert [seq.length(layer) for layer in range(3)] == [10, 0, 25]
