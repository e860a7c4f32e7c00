"""Making a TightCache leaves the model, and Transformers, working as before."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    DynamicCache,
    GenerationConfig,
)

from shrunken_models import shrunken_model
from tightkv.transformers import TightCache
from tiny_models import VOCABULARY, count_tokens, random_ids, tiny_model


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


def test_the_model_and_its_configuration_are_not_touched():
    def state():
        modules = [{**vars(m), "hooks": len(m._forward_pre_hooks)} for m in model.modules()]
        return [sorted(each) for each in modules], dict(vars(model.config)), model.training

    model = tiny_model(attention="sdpa").train()
    before, randomness, counts = state(), torch.get_rng_state(), count_tokens(model)
    cache = TightCache(model)
    assert not counts
    model.generate(random_ids(5), past_key_values=cache, max_new_tokens=2)
    assert state() == before
    assert torch.equal(torch.get_rng_state(), randomness)
    assert b"tightkv" not in pickle.dumps(tiny_model())


def test_continuous_batching_still_works():
    def answers():
        config = GenerationConfig(max_new_tokens=3, eos_token_id=-1)
        batching = ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
        results = model.generate_batch([[5, 6, 7]], config, batching, progress_bar=False)
        return [result.generated_tokens for result in results.values()]

    model = tiny_model(attention="sdpa")
    tight_logits(model, random_ids(5))
    assert answers() == model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=3)[:, 3:].tolist()


@pytest.mark.parametrize("part", ["model", "forward", "layer"])
def test_a_compiled_model_takes_either_kind_of_cache(part):
    model, ids = tiny_model(attention="sdpa", num_hidden_layers=1), random_ids(12)
    expected = model(ids).logits
    tight_logits(model, ids)
    whole_graph = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(whole_graph(ids, use_cache=False).logits, expected)
    if part == "model":
        model = torch.compile(model, backend="eager")
    elif part == "forward":
        model.forward = torch.compile(model.forward, backend="eager")
    else:
        model.model.layers[0].compile(backend="eager")
    cache = TightCache(model, format="exact")
    parts = [model(part, past_key_values=cache).logits for part in ids.split([10, 1, 1], dim=1)]
    torch.testing.assert_close(torch.cat(parts, dim=1), expected, atol=3e-4, rtol=0)
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("model_type", "target"), [("llama", "k_proj"), ("deepseek_v3", "kv_b_proj")]
)
def test_a_model_with_a_lora_adapter_gives_its_stock_logits(model_type, target):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=[target], init_lora_weights=False
    )
    model, ids = peft.get_peft_model(shrunken_model(model_type), config), random_ids(20)
    torch.testing.assert_close(tight_logits(model, ids), model(ids).logits, atol=3e-4, rtol=0)


def test_an_adapter_that_adds_tokens_is_refused():
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="PREFIX_TUNING adapter"):
        TightCache(peft.get_peft_model(tiny_model(), config))


def test_threads_that_share_a_cache_take_turns():
    def generate(seed, cache=None):
        return model.generate(random_ids(30, seed=seed), past_key_values=cache, max_new_tokens=10)

    model = tiny_model()
    cache = TightCache(model, format="exact")
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(generate, range(6), [cache] * 6))
        assert all(map(torch.equal, found, map(generate, range(6))))
        list(pool.map(lambda _: model(random_ids(3), past_key_values=cache), range(30)))
    assert [cache.sequences[0].length(layer) for layer in range(2)] == [39 + 90] * 2
