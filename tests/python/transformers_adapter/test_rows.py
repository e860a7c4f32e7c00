"""Padding, and the operations on whole rows: reorder, select, crop, reset."""

import numpy as np
import pytest
import torch

from shrunken_models import shrunken_model
from tightkv.transformers import TightCache
from tiny_models import random_ids, tiny_model


def contents(cache, row):
    """Every head's positions, keys and values, as one array."""
    sequence = cache.sequences[row]
    lanes = [sequence.read(layer, head) for layer in range(2) for head in range(2)]
    return np.concatenate([array.ravel() for lane in lanes for array in lane])


@pytest.fixture
def model():
    return tiny_model()


@pytest.fixture
def cache(model):
    """Three rows, most of whose tokens are sealed."""
    cache = TightCache(model, format="int4")
    model(random_ids(400, rows=3), past_key_values=cache)
    return cache


@pytest.mark.parametrize("options", [{"format": "exact"}, {"format": "int4", "recent": 0}], ids=str)
@pytest.mark.parametrize("rows", [2, 3], ids=["as many rows as KV heads", "more rows"])
@pytest.mark.parametrize(("tokens", "padding"), [(5, 3), (200, 50)])
def test_padding_with_huge_keys_changes_nothing(model, rows, tokens, padding, options):
    ids, step = random_ids(tokens, rows), random_ids(1, rows, seed=1)
    alone = TightCache(model, **options)
    expected = [model(part[1:2], past_key_values=alone).logits for part in (ids[:, padding:], step)]

    mask = torch.ones(rows, tokens + 1, dtype=torch.long)
    mask[1, :padding] = 0
    positions = (mask.cumsum(dim=1) - 1).clamp(min=0)
    cache = TightCache(model, **options)
    is_padding = (mask[:, :tokens] == 0)[..., None]
    with model.model.layers[0].self_attn.k_proj.register_forward_hook(
        lambda module, inputs, keys: keys.masked_fill(is_padding, 10_000)
    ):
        prompt = model(ids, mask[:, :-1], positions[:, :-1], past_key_values=cache).logits
    last = model(step, mask, positions[:, -1:], past_key_values=cache).logits

    assert prompt.isfinite().all()
    assert cache.sequences[1].length() == tokens - padding + 1
    torch.testing.assert_close(prompt[1:2, padding:], expected[0], atol=0.02, rtol=0)
    torch.testing.assert_close(last[1:2], expected[1], atol=0.02, rtol=0)


def test_reordering_moves_whole_rows_which_then_grow_apart(model, cache):
    before = [contents(cache, row) for row in range(3)]
    cache.reorder_cache(torch.tensor([2, 2, 0]))
    for row, source in enumerate([2, 2, 0]):
        np.testing.assert_array_equal(contents(cache, row), before[source])

    model(torch.tensor([[5], [6], [7]]), past_key_values=cache)
    first, second = (cache.sequences[row].read(0, 0)[1] for row in (0, 1))
    np.testing.assert_array_equal(first[:400], second[:400])
    assert not np.array_equal(first[400], second[400])


def test_swapping_and_forking_rows_a_thousand_times_changes_no_bit(cache):
    before = [contents(cache, row) for row in range(3)]
    size = cache.stats().bytes
    for _ in range(1000):
        cache.batch_repeat_interleave(2)
        cache.reorder_cache(torch.tensor([3, 1, 5]))
    for row in range(3):
        np.testing.assert_array_equal(contents(cache, row), before[row])
    assert cache.stats().bytes <= size


@pytest.mark.parametrize("indices", [[1], [False, True, False]], ids=["numbers", "a mask"])
def test_selecting_rows_frees_the_others(cache, indices):
    before, size = contents(cache, 1), cache.stats().bytes
    cache.batch_select_indices(torch.tensor(indices))
    np.testing.assert_array_equal(contents(cache, 0), before)
    assert cache.stats().bytes < 0.4 * size


def test_cropping_reaches_sealed_tokens(cache):
    before = [sequence.read(1, 1) for sequence in cache.sequences]
    cache.crop(torch.tensor(-300))
    assert cache.get_seq_length() == 100
    for sequence, lane in zip(cache.sequences, before, strict=True):
        for actual, expected in zip(sequence.read(1, 1), lane, strict=True):
            np.testing.assert_array_equal(actual, expected[:100])


def test_cropping_counts_padding_as_the_stock_cache_does(model):
    cache = TightCache(model)
    mask = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 0, 1, 1]])
    model(random_ids(5, rows=2), mask, past_key_values=cache)
    cache.crop(-3)
    assert [sequence.length() for sequence in cache.sequences] == [2, 0]


@pytest.mark.parametrize("argument", [1, -401])
def test_a_crop_outside_the_cache_is_refused(cache, argument):
    with pytest.raises(ValueError, match=f"crop got {argument}, .* from -400 to 0"):
        cache.crop(argument)
    assert cache.get_seq_length() == 400


@pytest.mark.parametrize("model_type", ["mistral", "lfm2"])
def test_a_crop_past_a_window_or_a_recurrent_state_reads_again(model_type):
    model, ids = shrunken_model(model_type), random_ids(600, rows=2)
    cache = TightCache(model, format="exact")
    mask = (torch.arange(600) >= torch.tensor([[190], [0]])).long()
    model(ids, mask, past_key_values=cache)
    cache.crop(-400)
    assert [sequence.length() for sequence in cache.sequences] == [10, 200]
    actual = model(ids[:, 200:205], mask[:, :205], past_key_values=cache).logits
    expected = model(ids[:, :205], mask[:, :205]).logits[:, 200:]
    torch.testing.assert_close(actual, expected, atol=3e-4, rtol=0)


def test_a_crop_that_would_need_embeddings_again_is_refused():
    model = tiny_model("mistral")
    cache = TightCache(model)
    model(inputs_embeds=model.get_input_embeddings()(random_ids(600)), past_key_values=cache)
    with pytest.raises(ValueError, match="images or embeddings; fork"):
        cache.crop(-400)
    assert cache.sequences[0].length() == 600


def test_reset_leaves_nothing_and_takes_any_batch_afterwards(model, cache):
    cache.reset()
    assert (cache.get_seq_length(), cache.stats().bytes, cache.stats().sequences) == (0, 0, 0)
    ids = random_ids(10, rows=2)
    fresh = model(ids, past_key_values=TightCache(model, format="int4")).logits
    assert torch.equal(model(ids, past_key_values=cache).logits, fresh)


def test_a_batch_of_another_size_is_refused(model, cache):
    with pytest.raises(ValueError, match="has 2 rows, expected the cache's 3"):
        model(random_ids(1, rows=2), past_key_values=cache)
