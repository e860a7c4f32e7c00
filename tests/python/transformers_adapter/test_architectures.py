"""With `format="exact"`, every supported architecture gives the stock cache's logits."""

import pytest
import torch
from transformers import DynamicCache

from tightkv.transformers import TightCache
from tightkv.transformers._architectures import ARCHITECTURES
from tiny_models import MODEL_TYPES, random_ids, tiny_model

CALLS = [70, 1, 1, 5, 1, 72]


def logits(model, cache, ids):
    parts = [model(part, past_key_values=cache).logits for part in ids.split(CALLS, dim=1)]
    return torch.cat(parts, dim=1).float()


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def test_every_supported_architecture_is_tested():
    assert list(ARCHITECTURES) == MODEL_TYPES


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_exact_format_gives_the_stock_logits(model_type):
    model, ids = tiny_model(model_type), random_ids(sum(CALLS), rows=2)
    expected = logits(model, DynamicCache(config=model.config), ids)
    actual = logits(model, TightCache(model, format="exact"), ids)
    torch.testing.assert_close(actual, expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_16_bit_model_is_as_close_to_float32_as_with_the_stock_cache(model_type, dtype):
    model, ids = tiny_model(model_type, dtype), random_ids(sum(CALLS))
    stock = logits(model, DynamicCache(config=model.config), ids)
    actual = logits(model, TightCache(model, format="exact"), ids)
    truth = model.float()(ids).logits
    assert error(actual, truth) < 1.25 * error(stock, truth)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_int8_stays_close_to_the_stock_logits(model_type):
    model, ids = tiny_model(model_type), random_ids(sum(CALLS))
    expected = model(ids).logits
    assert error(logits(model, TightCache(model, format="int8", recent=0), ids), expected) < 0.05


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_left_padded_batch_generates_the_stock_tokens(model_type):
    model, ids = tiny_model(model_type), random_ids(20, rows=3)
    mask = (torch.arange(20) >= torch.tensor([[0], [7], [19]])).long()
    options = {"attention_mask": mask, "max_new_tokens": 12}
    expected = model.generate(ids, **options)
    cache = TightCache(model, format="exact")
    assert torch.equal(model.generate(ids, past_key_values=cache, **options), expected)


@pytest.mark.parametrize("model_type", sorted(set(MODEL_TYPES) - {"gpt2"}))
def test_the_models_rope_is_the_one_that_moves_sinks(model_type):
    # With one layer a key depends on its own token alone, so shifted sinks must give what the
    # model gives for the visible tokens at positions 0 to 7.
    layer_types = {"layer_types": ["full_attention"]}
    model = tiny_model(model_type, num_hidden_layers=1, **layer_types)
    ids = random_ids(40)
    expected = model(torch.cat([ids[:, :2], ids[:, -6:]], dim=1)).logits[:, -1]
    cache = TightCache(model, format="exact", window=6, sinks=2, shift_sinks=True)
    model(ids[:, :-1], past_key_values=cache)
    actual = model(ids[:, -1:], past_key_values=cache).logits[:, -1]
    torch.testing.assert_close(actual, expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_dtype", "format", "stored"),
    [
        (torch.float32, "int4", torch.float16),
        (torch.float32, "exact", torch.float32),
        (torch.float16, "int4", torch.float16),
        (torch.bfloat16, "int4", torch.bfloat16),
    ],
)
def test_exact_tokens_take_their_type_from_the_model_and_the_format(model_dtype, format, stored):
    model, ids = tiny_model(dtype=model_dtype), random_ids(10)
    keys = model(ids).past_key_values.layers[0].keys[0, 0]
    cache = TightCache(model, format=format)
    model(ids, past_key_values=cache)
    held = torch.from_numpy(cache.sequences[0].read(0, 0)[1])
    assert torch.equal(held, keys.to(stored).float())
