"""SmolLM2-135M-Instruct, which is downloaded on first use."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tightkv.transformers import Context, TightCache
from tiny_models import prose

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the pass code?"
TEXT = f"{prose(30)} The pass code is 71542. {prose(40)}"


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(NAME)


def test_an_int4_cache_finds_a_pass_code_in_a_fraction_of_the_bytes(model, tokenizer):
    messages = [{"role": "user", "content": f"{TEXT}\n\n{QUESTION}"}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    cache = TightCache(model, format="int4")
    output = model.generate(**inputs, past_key_values=cache, max_new_tokens=16)
    assert "71542" in tokenizer.decode(output[0, inputs["input_ids"].shape[1] :])
    float16_bytes = cache.get_seq_length() * 30 * 3 * 64 * 2 * 2
    assert cache.stats().bytes < 0.6 * float16_bytes


@pytest.mark.parametrize("policy", [None, "kvzip"])
def test_a_quarter_of_the_tokens_still_holds_the_pass_code(model, tokenizer, policy):
    context = Context(model, tokenizer, TEXT, format="int4", recent=32, keep=0.25, policy=policy)
    assert "71542" in context.ask(QUESTION, max_new_tokens=16)
