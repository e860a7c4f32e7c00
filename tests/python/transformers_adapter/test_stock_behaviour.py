"""Making a TightCache leaves the model, and Transformers, working as before."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

from tightkv.transformers import TightCache
from tiny_models import VOCABULARY, random_ids, tiny_model


def tight_logits(model, ids):
    return model(ids, past_key_values=TightCache(model, format="exact")).logits


@pytest.mark.parametrize(
    ("model_type", "attention"),
    [("llama", "sdpa"), ("mistral", "sdpa"), ("gemma2", "eager"), ("gpt_oss", "eager")],
)
def test_stock_caches_and_no_cache_give_the_same_bits_as_before(model_type, attention):
    def results():
        steps = model.generate(
            ids, attention_mask=mask, max_new_tokens=4, output_logits=True, **as_dict
        )
        return [*steps.logits, model(ids, mask, use_cache=False).logits]

    model, ids = tiny_model(model_type, attention=attention), random_ids(20, rows=2)
    mask = (torch.arange(20) >= torch.tensor([[0], [5]])).long()
    as_dict = {"return_dict_in_generate": True}
    before = results()
    tight_logits(model, ids)
    torch.testing.assert_close(results(), before, atol=0, rtol=0)


def test_images_and_attention_weights_still_work_with_a_stock_cache():
    model = tiny_model("gemma3")
    ids = torch.tensor([[1, *[VOCABULARY - 1] * 4, 2]])
    inputs = {
        "pixel_values": torch.randn(1, 3, 8, 8),
        "token_type_ids": (ids == VOCABULARY - 1).long(),
        "output_attentions": True,
    }
    before = model(ids, **inputs)
    TightCache(model)
    after = model(ids, **inputs)
    assert torch.equal(after.logits, before.logits)
    assert torch.equal(after.attentions[0], before.attentions[0])


def test_stock_caches_keep_their_own_layer_classes():
    model = tiny_model("gemma2")
    TightCache(model)
    layers = DynamicCache(config=model.config).layers
    assert {type(layer).__module__ for layer in layers} == {"transformers.cache_utils"}


def test_a_cache_still_works_after_the_attention_is_set_back():
    model, ids = tiny_model(), random_ids(20)
    cache = TightCache(model, format="exact")
    model(ids[:, :10], past_key_values=cache)
    model.set_attn_implementation("sdpa")
    actual = model(ids[:, 10:], past_key_values=cache).logits
    torch.testing.assert_close(actual, model(ids).logits[:, 10:], atol=3e-4, rtol=0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_the_model_uses_its_own_weights(clone):
    model, ids = tiny_model(), random_ids(10)
    expected = model.generate(ids, max_new_tokens=4)
    TightCache(model)
    twin = clone(model)
    model.lm_head.weight.zero_()
    cache = TightCache(twin, format="exact")
    assert torch.equal(twin.generate(ids, past_key_values=cache, max_new_tokens=4), expected)


def test_a_saved_model_does_not_depend_on_tightkv(tmp_path):
    model = tiny_model()
    TightCache(model)
    model.save_pretrained(tmp_path)
    assert "tightkv" not in (tmp_path / "config.json").read_text()
    assert AutoModelForCausalLM.from_pretrained(tmp_path).config._attn_implementation == "sdpa"


def test_threads_can_share_a_model_with_either_kind_of_cache():
    def generate(cache):
        return model.generate(ids, past_key_values=cache, max_new_tokens=20)

    model, ids = tiny_model(), random_ids(20)
    expected = generate(None)
    caches = [TightCache(model, format="exact"), None, TightCache(model, format="exact"), None]
    with ThreadPoolExecutor(len(caches)) as pool:
        assert all(torch.equal(output, expected) for output in pool.map(generate, caches))
