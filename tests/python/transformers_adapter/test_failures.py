"""What a TightCache cannot do is refused with a reason, and a failed pass leaves no trace."""

import pytest
import torch

import tightkv
from shrunken_models import shrunken_model
from tightkv.transformers import TightCache
from tiny_models import random_ids, tiny_model


@pytest.fixture
def model():
    return tiny_model()


def test_a_supported_model_changed_to_compute_on_the_cache_is_refused(model):
    cache = TightCache(model)
    update = cache.update
    cache.update = lambda *args, **kwargs: [2 * states for states in update(*args, **kwargs)]
    with pytest.raises(RuntimeError, match="computes on the keys or values"):
        model(random_ids(5), past_key_values=cache)


@pytest.mark.parametrize("layer", [0, 1])
def test_a_layer_that_attends_by_itself_is_refused(model, layer):
    def attend_without_the_interface(hidden_states, **kwargs):
        cache.update(hidden_states, hidden_states, layer)
        return hidden_states, None

    cache = TightCache(model)
    model.model.layers[layer].self_attn.forward = attend_without_the_interface
    with pytest.raises(RuntimeError, match="what the cache returns"):
        model(random_ids(5), past_key_values=cache)
    assert cache.stats().bytes == 0


def test_a_model_off_the_cpu_is_refused(model):
    cache = TightCache(model)
    model.to("meta")
    with pytest.raises(ValueError, match=r"on 'meta'.*only on the CPU"):
        TightCache(model)
    with pytest.raises(ValueError, match=r"on 'meta'.*only on the CPU"):
        model(random_ids(5).to("meta"), past_key_values=cache)


def test_other_things_than_a_causal_model_in_a_known_type_are_refused(model):
    with pytest.raises(TypeError, match="got LlamaConfig"):
        TightCache(model.config)
    with pytest.raises(TypeError, match="float64"):
        TightCache(model.double())
    with pytest.raises(ValueError, match="add_cross_attention"):
        TightCache(tiny_model("gpt2", add_cross_attention=True))
    with pytest.raises(ValueError, match="use_bidirectional_attention"):
        TightCache(tiny_model("gemma3_text", use_bidirectional_attention=True))


@pytest.mark.parametrize("has_had_a_cache", [False, True])
def test_another_models_cache_is_refused(model, has_had_a_cache):
    other = tiny_model()
    if has_had_a_cache:
        TightCache(other)
    with pytest.raises((ValueError, RuntimeError), match=r"make one with TightCache\(model\)"):
        other(random_ids(5), past_key_values=TightCache(model))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attention_mask": torch.zeros(1, 1, 4, 14)}, "4-D mask needs a stock cache"),
        ({"attention_mask": torch.ones(1, 4)}, r"is \(1, 4\), expected \(1, 14\)"),
        ({"attention_mask": (torch.arange(14) != 3)[None]}, r"attention_mask\[0, 3\] is 0"),
        ({"position_ids": torch.tensor([[0, 1, 2, 3]])}, "stored twice"),
        ({"position_ids": torch.tensor([[10, 11, 0, 1]])}, "packed sequences"),
        ({"output_attentions": True}, "never forms the attention weights"),
        ({"max_length_q": 4}, "layer 0's attention is given 'max_length_q'"),
        ({"position_bias": torch.zeros(1, 4, 4, 14)}, "given 'position_bias'"),
        ({"is_causal": False}, "always causal"),
    ],
)
def test_arguments_that_cannot_be_honoured_are_refused(model, arguments, message):
    cache = TightCache(model)
    model(random_ids(10), past_key_values=cache)
    before = cache.stats().bytes
    with pytest.raises(ValueError, match=message):
        model(random_ids(4), past_key_values=cache, **arguments)
    assert (cache.get_seq_length(), cache.stats().bytes) == (10, before)


def test_attention_dropout_is_refused():
    model = tiny_model(attention_dropout=0.1).train()
    with pytest.raises(ValueError, match=r"model\.eval\(\)"):
        model(random_ids(5), past_key_values=TightCache(model))


def test_a_forward_pass_needs_no_no_grad_but_a_backward_pass_is_refused():
    model, ids = tiny_model("gpt_oss").requires_grad_(True), random_ids(5)
    logits = model(ids, past_key_values=TightCache(model, format="exact")).logits
    torch.testing.assert_close(logits, model(ids).logits, atol=3e-4, rtol=0)
    with pytest.raises(RuntimeError, match="no gradient"):
        logits.sum().backward()


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("model_type", ["llama", "gemma2", "falcon_h1"])
@pytest.mark.parametrize(("cached", "new"), [(0, 10), (30, 1), (30, 300)])
def test_an_interrupted_pass_is_undone(model_type, interruption, cached, new):
    def interrupt(*_):
        raise interruption

    model, ids = shrunken_model(model_type), random_ids(cached + new)
    cache = TightCache(model, format="exact")
    if cached:
        model(ids[:, :cached], past_key_values=cache)
    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(interruption):
        model(random_ids(new, seed=1), past_key_values=cache)

    assert cache.get_seq_length() == cached
    actual = model(ids[:, cached:], past_key_values=cache).logits
    torch.testing.assert_close(actual, model(ids).logits[:, cached:], atol=3e-4, rtol=0)


def test_running_out_of_memory_in_a_later_layer_undoes_the_earlier_ones(model):
    ids = random_ids(1010)
    unlimited = TightCache(model, format="exact")
    model(ids, past_key_values=unlimited)
    cache = TightCache(model, format="exact", max_bytes=unlimited.stats().bytes * 3 // 4)
    model(ids[:, :10], past_key_values=cache)
    before = cache.stats().bytes

    with pytest.raises(tightkv.CacheFull):
        model(ids[:, 10:], past_key_values=cache)
    assert cache.stats().bytes <= before + 1024  # A list of pages may keep its capacity.
    assert [cache.sequences[0].length(layer) for layer in range(2)] == [10, 10]


def fail(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("policy", ["snapkv", "h2o", "echo"])
@pytest.mark.parametrize("new", [1, 20, 150])
@pytest.mark.parametrize("place", ["model.layers.1", "lm_head"])
def test_an_interrupted_pass_leaves_no_scores_or_evictions(model, policy, new, place):
    cache = TightCache(model, format="int4", policy=policy, budget=150, recent=8)
    model(random_ids(200), past_key_values=cache)
    before = cache.sequences[0].to_bytes()
    with (
        model.get_submodule(place).register_forward_pre_hook(fail),
        pytest.raises(KeyboardInterrupt),
    ):
        model(random_ids(new, seed=1), past_key_values=cache)
    assert cache.sequences[0].to_bytes() == before


def test_a_refused_generate_does_not_cut_the_cache_back(model):
    cache = TightCache(model)
    model(random_ids(50), past_key_values=cache)
    before = cache.sequences[0].to_bytes()
    with pytest.raises(ValueError, match="attention weights"):
        model.generate(random_ids(9, seed=1), past_key_values=cache, output_attentions=True)
    assert cache.sequences[0].to_bytes() == before


def test_several_tokens_at_once_are_refused_where_the_model_would_forget_its_state():
    model = shrunken_model("jamba")
    cache = TightCache(model)
    model(random_ids(10), past_key_values=cache)
    with pytest.raises(ValueError, match=r"5 tokens.*a token at a time"):
        model(random_ids(5), past_key_values=cache)
