"""Policies that are written in Python."""

import gc
import weakref

import numpy as np
import pytest
import torch

import tightkv
from reference import attend_in_chunks, contents, make_cache, qkv


def low_norms(layer):
    return [-np.linalg.norm(keys, axis=1) for keys in layer.keys]


def filled(policy, **options):
    cache = make_cache(layers=2, kv_heads=2, policy=policy, recent=8, **options)
    seq = cache.sequence()
    for layer in range(2):
        seq.attend(layer, *qkv(200, 4, 2, seed=layer))
    return cache, seq


def test_the_function_is_given_what_read_returns_and_the_last_queries():
    given = []

    def noting(layer):
        given.append(layer)
        return layer.positions

    cache = make_cache(layers=2, kv_heads=2, value_dim=48, dtype="float32", policy=noting)
    seq = cache.sequence()
    q, k, v = qkv(300, 6, 2, value_dim=48)
    for layer in range(2):
        attend_in_chunks(seq, q, k, v, [280, 19, 1], layer, scale=0.25)
    seq.retain(1, 0, range(100, 300))
    held = [seq.read(1, head) for head in range(2)]
    seq.evict(0.9)
    assert [layer.index for layer in given] == [0, 1]
    for head, expected in enumerate(held):
        last = given[1]
        np.testing.assert_equal(
            [last.positions[head], last.keys[head], last.values[head]], expected
        )
        np.testing.assert_array_equal(last.queries[head], q[-64:, 3 * head : 3 * head + 3] / 4)


@pytest.mark.parametrize("options", [{}, {"budget": 60}], ids=["evict", "budget"])
@pytest.mark.parametrize("wrap", [list, np.stack, lambda x: torch.tensor(np.stack(x))])
def test_a_function_keeps_what_the_built_in_policy_of_its_formula_does(options, wrap):
    results = []
    for name in ("knorm", lambda layer: wrap(low_norms(layer))):
        cache, seq = filled(tightkv.Policy(name, share="head", summaries=4), **options)
        seq = cache.from_bytes(seq.to_bytes())
        seq.evict(0.5)
        results.append(contents(seq, 2, 2))
    assert results[0] == results[1]


def test_after_append_alone_it_has_no_queries():
    def no_queries(layer):
        assert layer.queries[0].shape == (0, 1, 64)
        return layer.positions

    seq = make_cache(policy=no_queries, sinks=0, recent=0).sequence()
    seq.append(0, *qkv(10)[1:])
    seq.evict(0.2)
    assert seq.read(0, 0)[0].tolist() == [8, 9]


@pytest.mark.parametrize(
    ("spoil", "kind", "message"),
    [
        (lambda scores: 1 / 0, RuntimeError, "layer 1 with ZeroDivisionError"),
        (lambda scores: None, ValueError, "returned None for layer 1"),
        (lambda scores: scores[:1], ValueError, "1 heads of layer 1, which has 2"),
        (lambda scores: [x[1:] for x in scores], ValueError, "scores for head 0 of layer 1"),
        (lambda scores: [x[:, None] for x in scores], ValueError, "head 0 of layer 1"),
        (lambda scores: [scores[0], scores[1] * np.nan], ValueError, "NaN for head 1 of layer 1"),
        (lambda scores: ["high", "low"], (TypeError, ValueError), "head 0 of layer 1"),
    ],
)
def test_a_bad_function_evicts_nothing_and_the_layer_is_named(spoil, kind, message):
    def policy(layer):
        return spoil(low_norms(layer)) if layer.index == 1 else low_norms(layer)

    cache, seq = filled(policy, budget=200)
    step = qkv(100, 4, 2)
    seq.attend(0, *step)
    before = seq.to_bytes(), cache.stats().bytes
    for call in (lambda: seq.evict(0.5), lambda: seq.attend(1, *step)):
        with pytest.raises(kind, match=message):
            call()
        assert (seq.to_bytes(), cache.stats().bytes) == before


def test_an_interrupt_stays_one():
    def interrupted(layer):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        filled(interrupted)[1].evict(0.5)


@pytest.mark.parametrize("use", [lambda seq: seq.read(0, 0), lambda seq: seq.close()])
def test_a_function_that_uses_its_sequence_is_refused_and_does_not_hang(use):
    _, seq = filled(lambda layer: use(seq))
    with pytest.raises(RuntimeError, match="cannot use a sequence"):
        seq.evict(0.5)
    assert len(seq.read(0, 0)[0]) == 200


def test_the_function_lives_as_long_as_a_sequence_and_no_longer():
    class Owner:
        def score(self, layer):
            return low_norms(layer)

    owner = Owner()
    owner.seq = seq = filled(owner.score)[1]
    alive = weakref.ref(owner)
    del owner
    gc.collect()
    seq.evict(0.5)
    del seq
    gc.collect()
    assert alive() is None


def test_the_name_without_a_function_says_what_is_missing():
    with pytest.raises(ValueError, match="function"):
        filled("function")[1].evict(0.5)
