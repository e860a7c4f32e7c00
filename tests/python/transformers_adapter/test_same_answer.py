"""Neither a cache nor a store ever changes the answer."""

import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from transformers import DynamicCache

from census import answer, assert_same_answer
from shrunken_models import shrunken_model
from tightkv.transformers import Context, TightCache
from tiny_models import CHECKED_TOKENS, byte_tokenizer, count_tokens, prose, random_ids, tiny_model


def embedded_logits(model, ids, cache=None):
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    embeddings = model.get_input_embeddings()(ids)
    output = model.generate(inputs_embeds=embeddings, past_key_values=cache, **options)
    return torch.stack(output.logits)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "qwen3_next", "jamba"])
def test_embeddings_are_compared_with_what_the_cache_holds(model_type):
    model, first = shrunken_model(model_type), random_ids(40)
    cache = TightCache(model, format="exact")
    other = torch.cat([first[:, :20], random_ids(50, seed=1)], 1)
    for ids in first, other, other[:, :30], first:
        found, expected = embedded_logits(model, ids, cache), embedded_logits(model, ids)
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
        assert_same_answer(answer(model, other, cache=cache), answer(model, other))


def test_an_id_and_its_embedding_are_read_only_once():
    model, ids = tiny_model(), random_ids(90)
    cache, widths = TightCache(model), []
    model.model.norm.register_forward_pre_hook(lambda _, x: widths.append(x[0].shape[1]))
    embedded_logits(model, ids[:, :30], cache)
    answer(model, ids[:, :60], cache=cache)
    embedded_logits(model, ids, cache)
    assert [width for width in widths if width > 1] == [30, 30, 30]


def steer(model, strength=1.0, start=0):
    def hook(module, args, kwargs, output):
        later = kwargs["position_ids"][..., None] >= start
        return output + strength * later * output.norm(dim=-1, keepdim=True) / 8

    return model.model.layers[0].register_forward_hook(hook, with_kwargs=True)


@pytest.mark.parametrize(
    ("model_type", "how"),
    [
        ("llama", {}),
        ("llama", {"strength": 0.03}),
        ("llama", {"start": 50}),
        ("mistral", {}),
        ("gemma2", {}),
    ],
)
def test_a_steered_model_and_a_plain_one_each_get_their_own_pages(tmp_path, model_type, how):
    def check():
        expected = answer(model, ids)
        counts.clear()
        cache = TightCache(model, format="exact", store=tmp_path)
        assert_same_answer(answer(model, ids, cache=cache), expected)
        return sum(counts)

    model, ids = tiny_model(model_type), random_ids(150)
    counts = count_tokens(model)
    for is_stored in False, True:
        with steer(model, **how):
            assert (check() < 64) == is_stored
        assert (check() < 64) == is_stored


def test_an_evicted_document_is_checked_too(tmp_path):
    model, options = tiny_model(), {"keep": 0.5, "recent": 16, "format": "int4"}
    with steer(model):
        Context(model, byte_tokenizer(), prose(20), store=tmp_path, **options)
    found, expected = (
        Context(model, byte_tokenizer(), prose(20), store=store, **options).cache.sequences[0]
        for store in (tmp_path, None)
    )
    assert found.to_bytes() == expected.to_bytes()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("format", ["exact", "int8", "int4", "int3", "int2"])
def test_rounding_does_not_fail_the_check(tmp_path, dtype, format):
    model, ids = tiny_model(dtype=dtype, initializer_range=0.05), random_ids(330)
    counts = count_tokens(model)
    for _ in range(2):
        counts.clear()
        answer(model, ids, cache=TightCache(model, format=format, recent=0, store=tmp_path))
    assert sum(counts) == 330 - 324 + 3 + CHECKED_TOKENS


@pytest.mark.parametrize("options", [{}, {"budget": 500}])
def test_an_activated_lora_reads_its_prompt_in_one_pass(tmp_path, options):
    ids = random_ids(150)
    settings = {"task_type": "CAUSAL_LM", "target_modules": ["k_proj", "v_proj"]}
    invocation = ids[0, 100:103].tolist()
    config = peft.LoraConfig(
        **settings, init_lora_weights=False, alora_invocation_tokens=invocation
    )
    model = peft.get_peft_model(tiny_model(), config).eval()
    cache = TightCache(model, format="exact", store=tmp_path, **options)
    for prompt in ids, ids, ids[:, 10:]:
        assert_same_answer(answer(model, prompt, cache=cache), answer(model, prompt))


def test_one_weight_that_is_edited_through_data_is_noticed(tmp_path):
    model, ids = tiny_model(), random_ids(150)
    cache = TightCache(model, format="exact", store=tmp_path)
    answer(model, ids, cache=cache)
    model.get_input_embeddings().weight.data[ids[0, 70], 5:8] += 3
    for stale in TightCache(model, format="exact", store=tmp_path), cache:
        assert_same_answer(answer(model, ids, cache=stale), answer(model, ids))


@pytest.mark.parametrize("model_type", ["mistral", "llama4_text"])
@pytest.mark.parametrize("has_store", [False, True])
def test_padding_inside_a_window_gives_the_stock_logits_or_is_refused(
    tmp_path, model_type, has_store
):
    model, refused = shrunken_model(model_type), []
    for tokens, hole in (4, 1), (90, 2), (90, 40), (90, 87):
        ids, mask = random_ids(tokens), (torch.arange(tokens) != hole).long()[None]
        cache = TightCache(model, format="exact", store=tmp_path if has_store else None)
        try:
            found = answer(model, ids, mask, cache)
        except ValueError as error:
            refused.append(
                "move all padding to the left" in str(error) and cache.get_seq_length() == 0
            )
        else:
            assert_same_answer(found, answer(model, ids, mask))
    assert refused == [True] * 3


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "deepseek_v3", "glm4"])
def test_keys_and_values_read_as_the_stock_caches_do(model_type):
    model, ids = shrunken_model(model_type), random_ids(70, rows=2)
    caches = TightCache(model, format="exact"), DynamicCache(config=model.config)
    assert caches[0].layers[0].keys is None
    for cache in caches:
        model(ids, past_key_values=cache)
    torch.testing.assert_close(*map(list, caches), atol=1e-3, rtol=0)
    torch.testing.assert_close(*(x.layers[1].values for x in caches), atol=1e-3, rtol=0)
    if model_type == "gemma2":
        return  # Transformers 5.15 converts no cache with a window, not even its own.
    logits = [model(ids[:, :2], past_key_values=DynamicCache(x)).logits for x in caches]
    torch.testing.assert_close(*logits, atol=1e-3, rtol=0)


def test_keys_that_form_no_tensor_say_what_to_use():
    cache = TightCache(model := tiny_model(), recent=16)
    model(random_ids(300), past_key_values=cache)
    with pytest.raises(AttributeError, match="DynamicCache"):
        cache.layers[0].keys = cache.layers[0].keys[:, :, :5]
    cache.evict(0.5)
    with pytest.raises(ValueError, match=r"sequences\[row\]\.read"):
        list(cache)


OFFLOADED = """
import sys
from transformers import AutoModelForCausalLM
from census import answer, assert_same_answer
from tightkv.transformers import TightCache
from tiny_models import random_ids

folder = sys.argv[1]
places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"], "cpu")
places |= {"model.layers.0": "cpu", "model.layers.1": "disk"}
model = AutoModelForCausalLM.from_pretrained(folder, device_map=places, offload_folder=folder)
assert any(weight.is_meta for weight in model.parameters())
cache, ids = TightCache(model, format="exact", recent=16), random_ids(150)
assert_same_answer(answer(model, ids, cache=cache), answer(model, ids))
cache.evict(0.5)
"""

RENAMED = """
import pytest, transformers
from tightkv.transformers import TightCache
from tiny_models import tiny_model

del transformers.GenerationMixin._sample
with pytest.raises(RuntimeError, match="has no LlamaForCausalLM._sample"):
    TightCache(tiny_model())
"""


@pytest.mark.parametrize("program", [OFFLOADED, RENAMED], ids=["offloaded", "renamed"])
def test_in_a_process_that_has_wrapped_nothing_yet(tmp_path, program):
    tiny_model().save_pretrained(tmp_path)
    command = [sys.executable, "-c", program, tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
