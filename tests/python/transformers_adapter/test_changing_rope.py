"""Models whose RoPE frequencies switch at token 32."""

import inspect

import pytest
import torch
from transformers import Phi3ForCausalLM

from tightkv.transformers import TightCache
from tiny_models import random_ids, tiny_model

SWITCH = 32
PHI3_READS_ALL_AGAIN = "next_sequence_length" in inspect.getsource(
    Phi3ForCausalLM.prepare_inputs_for_generation
)


def dynamic_llama():
    rope = {"rope_type": "dynamic", "rope_theta": 10_000.0, "factor": 4.0}
    return tiny_model(max_position_embeddings=SWITCH, rope_parameters=rope)


def longrope_phi3():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    return tiny_model("phi3", original_max_position_embeddings=SWITCH, rope_parameters=rope)


@pytest.mark.parametrize("make_model", [dynamic_llama, longrope_phi3])
@pytest.mark.parametrize("prompt", [20, 40], ids=["crossing the switch", "starting beyond it"])
def test_logits_match_the_stock_caches(make_model, prompt):
    if make_model is longrope_phi3 and prompt < SWITCH and not PHI3_READS_ALL_AGAIN:
        pytest.skip("this release of Transformers loses the context here")
    options = {"max_new_tokens": 24, "output_logits": True, "return_dict_in_generate": True}
    expected = make_model().generate(random_ids(prompt), **options)
    model = make_model()
    cache = TightCache(model, format="exact")
    actual = model.generate(random_ids(prompt), past_key_values=cache, **options)
    torch.testing.assert_close(actual.logits, expected.logits, atol=3e-4, rtol=0)
    assert cache.get_seq_length() == prompt + 23


@pytest.mark.parametrize("make_model", [dynamic_llama, longrope_phi3])
@pytest.mark.parametrize("how", [{}, {"prefill_chunk_size": 8}], ids=str)
def test_a_chat_that_passes_the_switch_and_comes_back_mixes_no_frequencies(make_model, how):
    model = make_model()
    cache = TightCache(model, format="exact")
    for length in (20, 50, 60, 25):
        ids = random_ids(60)[:, :length]
        options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
        actual = model.generate(ids, past_key_values=cache, **options, **how).logits[0]
        torch.testing.assert_close(actual, make_model()(ids).logits[:, -1], atol=3e-4, rtol=0)


@pytest.mark.parametrize("only_new", [False, True])
def test_an_answer_that_passes_longropes_switch_reads_everything_again(only_new):
    model, ids = longrope_phi3(), random_ids(28)
    cache = TightCache(model, format="exact")
    model(ids[:, :10], past_key_values=cache)
    options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    given = ids[:, 10:] if only_new else ids
    output = model.generate(given, attention_mask=ids > 0, past_key_values=cache, **options)
    whole = torch.cat([ids, output.sequences[:, -8:-1]], dim=1)
    torch.testing.assert_close(output.logits[-1], model(whole).logits[:, -1], atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    "options", [{"policy": "echo"}, {"window": 8, "sinks": 2, "shift_sinks": True}]
)
@pytest.mark.parametrize(
    ("make_model", "reason"),
    [
        (dynamic_llama, "'dynamic' RoPE"),
        (longrope_phi3, "'longrope' RoPE"),
        (lambda: tiny_model("gpt2"), "no RoPE"),
    ],
)
def test_what_needs_fixed_frequencies_is_refused_by_name(make_model, reason, options):
    with pytest.raises(ValueError, match=reason):
        TightCache(make_model(), **options)
