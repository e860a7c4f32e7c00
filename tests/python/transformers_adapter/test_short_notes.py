"""SmolLM2-135M-Instruct, which is downloaded on first use, on notes too short to evict from."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tightkv.transformers import Context
from tiny_models import prose

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(("sentences", "code"), [(18, "71542"), (45, "30968")])
def test_a_pass_code_early_in_a_short_note_is_found(sentences, code):
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    text = f"{prose(sentences // 4)} The pass code is {code}. {prose(sentences * 3 // 4)}"
    context = Context(model, AutoTokenizer.from_pretrained(NAME), text, format="int4", keep=0.25)
    assert code in context.ask("What is the pass code?", max_new_tokens=16)
