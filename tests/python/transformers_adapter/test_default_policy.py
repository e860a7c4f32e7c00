"""Every way to evict without naming a policy gives what `far_echo` would."""

import pickle

import numpy as np
import pytest
import torch

from tightkv.transformers import ModelStore, TightCache
from tiny_models import CHECKED_TOKENS, count_tokens, random_ids, tiny_model

OPTIONS = {"format": "exact", "recent": 16}
FAR_ECHO = "far_echo"


@pytest.fixture
def model():
    return tiny_model()


def filled(model, policy=None, embedded=0, **options):
    """The last so many of its 500 tokens are `embedded`."""
    cache, ids = TightCache(model, policy=policy, **OPTIONS, **options), random_ids(500)
    if embedded < 500:
        model(ids[:, : 500 - embedded], past_key_values=cache)
    if embedded:
        embeddings = model.get_input_embeddings()(ids[:, -embedded:])
        model(inputs_embeds=embeddings, past_key_values=cache)
    return cache


def overlap(first, second):
    """The share of the tokens held that both hold."""
    a, b = (
        {(i, j, x) for i in range(2) for j in range(2) for x in cache.sequences[0].read(i, j)[0]}
        for cache in (first, second)
    )
    return len(a & b) / max(len(a), len(b))


@pytest.mark.parametrize("how", [{}, {"max_bytes": 10**8}, {"embedded": 500}, {"embedded": 100}])
def test_evicting_twice_is_as_with_far_echo(model, how):
    caches = filled(model, **how), filled(model, FAR_ECHO, **how)
    counts = count_tokens(model)
    for cache in caches:
        cache.evict(0.6)
        model(random_ids(100, seed=1), past_key_values=cache)
        cache.evict(0.55)
    assert overlap(*caches) > 0.97
    text_without_scores = 0 if "max_bytes" in how else 500 - how.get("embedded", 0)
    assert sum(counts) == 2 * 100 + text_without_scores


def test_a_row_that_is_thinned_by_itself_is_scored_too(model):
    caches = filled(model), filled(model, FAR_ECHO)
    for cache in caches:
        cache.sequences[0].evict(0.3)
    assert overlap(*caches) == 1


def test_what_cannot_be_scored_is_refused(model):
    cache = pickle.loads(pickle.dumps(filled(model)))
    before = cache.sequences[0].to_bytes()
    with pytest.raises(ValueError, match=r"500 tokens have no scores.*call the model"):
        cache.evict(0.5)
    assert cache.sequences[0].to_bytes() == before
    model(random_ids(1), past_key_values=cache)
    cache.evict(0.5)
    assert len(cache.sequences[0].read(0, 0)[0]) < 450


@pytest.mark.parametrize("policy", [None, "echo"])
@pytest.mark.parametrize("writer", ["none", "the same", "one without scores"])
def test_a_store_changes_nothing_that_a_budget_keeps(model, tmp_path, writer, policy):
    def generated(ids, **options):
        cache = TightCache(model, **OPTIONS, **options)
        model.generate(ids, past_key_values=cache, max_new_tokens=1, prefill_chunk_size=260)
        return cache

    ids, options = random_ids(521), {"budget": 260, "policy": policy}
    expected = generated(ids, **options)
    if writer != "none":
        other = torch.cat([ids[:, :260], random_ids(30, seed=1)], 1)
        generated(other, store=tmp_path, **options if writer == "the same" else {})
    counts = count_tokens(model)
    assert overlap(generated(ids, store=tmp_path, **options), expected) > 0.93
    if writer == "the same" and policy is None:
        assert sum(counts) == 521 - 260 + CHECKED_TOKENS


def test_a_shared_store_has_the_same_default(model):
    ids, options = random_ids(500), {"budget": 100, **OPTIONS}
    caches = (
        TightCache(model, store=ModelStore(model, **options)),
        TightCache(model, policy="far_echo", **options),
    )
    np.testing.assert_array_equal(*(model(ids, past_key_values=x).logits for x in caches))
    assert overlap(*caches) == 1
