"""With `format="exact"`, every family of models gives the stock cache's logits."""

import pytest
import torch
from transformers import DynamicCache
from transformers.models.llama import modeling_llama

import census
import tightkv
from shrunken_models import shrunken_model
from tightkv._snapshot_settings import saved_keywords
from tightkv.transformers import TightCache
from tiny_models import MODEL_TYPES, random_ids, tiny_model

FAMILIES = {
    "cohere2": "sliding",
    "deepseek_v3": "latent",
    "falcon_h1": "recurrent",
    "gemma3n_text": "sliding shared",
    "gemma4_text": "sliding shared",
    "glm4": "plain",
    "granitemoehybrid": "recurrent",
    "jamba": "recurrent one-by-one",
    "lfm2": "recurrent",
    "llama4_text": "chunked",
    "mistral3": "sliding multimodal",
    "nemotron_h": "recurrent",
    "olmo3": "sliding",
    "opt": "unknown-rope",
    "qwen3_5": "recurrent multimodal",
    "qwen3_next": "recurrent",
    "qwen3_vl": "multimodal",
    "smollm3": "plain",
}
CALLS = [70, 1, 1, 5, 1, 72]


def logits(model, cache, ids):
    parts = [model(part, past_key_values=cache).logits for part in ids.split(CALLS, dim=1)]
    return torch.cat(parts, dim=1).float()


def error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("model_type", FAMILIES)
def test_each_family_gives_the_stock_logits_and_has_the_right_rope(model_type):
    assert census.verdict(model_type) == ("served", FAMILIES[model_type])


@pytest.mark.parametrize("model_type", ["gemma4_text", "llama4_text", "qwen3_next", "deepseek_v3"])
def test_sdpa_is_served_as_eager_attention_is(model_type):
    model = shrunken_model(model_type, attention="sdpa")
    census.check_turns(model, census.stock_turns(model))


@pytest.mark.parametrize("model_type", sorted(set(FAMILIES) - {"opt", "mistral3"}))
def test_each_family_runs_in_int4_and_is_evicted_by_echo(model_type):
    model, ids = shrunken_model(model_type, torch.bfloat16), random_ids(300)
    expected = model(input_ids=ids).logits[:, -1].float()
    cache = TightCache(model, format="int4", policy="echo", recent=16)
    model(input_ids=ids[:, :-1], past_key_values=cache)
    assert (
        error(model(input_ids=ids[:, -1:], past_key_values=cache.fork()).logits[:, -1], expected)
        < 0.5
    )
    size = cache.stats().bytes
    cache.evict(0.25)
    assert cache.stats().bytes < size
    assert census.answer(model, ids, cache=cache)[1].isfinite().all()


def test_latent_attention_stores_its_latent_and_not_the_expanded_heads():
    model = shrunken_model("deepseek_v3")
    cache = TightCache(model, format="exact")
    model(random_ids(10), past_key_values=cache)
    if model(random_ids(10)).past_key_values.layers[0].keys.shape[1] > 1:
        pytest.skip("this release of Transformers caches the expanded heads")
    _, keys, values = cache.sequences[0].read(0, 0)
    assert (keys.shape, values.shape) == ((10, 8), (10, 32))


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [
        ("deepseek_v32", r"layer 0 needs a Dynamic\w+Layer"),
        ("diffllama", "layer 0 computes on the keys or values"),
        ("doge", "layer 0 adds a bias"),
        ("mamba", "none of its layers keeps keys"),
        ("moshi", "layer 0 (has a window in the stock cache|is not causal)"),
        ("mpt", "layer 0 computes attention itself"),
        ("recurrent_gemma", "it keeps .* (outside the|in its) cache"),
    ],
)
def test_what_cannot_be_served_is_refused_with_the_reason(model_type, reason):
    with pytest.raises(ValueError, match=f"'{model_type}' model: .*{reason}.*use a stock cache"):
        TightCache(shrunken_model(model_type))


def test_a_prompt_that_sdpa_would_read_both_ways_without_a_mask_is_refused():
    model = shrunken_model("paligemma", attention="sdpa")
    cache = TightCache(model)
    with pytest.raises(ValueError, match=r"layer 0 is not causal under sdpa.*token_type_ids"):
        census.answer(model, random_ids(20), cache=cache)
    assert cache.get_seq_length() == 0


def test_a_model_whose_own_attention_function_differs_is_refused(monkeypatch):
    def sharper(module, query, *args, **kwargs):
        return eager(module, 2 * query, *args, **kwargs)

    eager = modeling_llama.eager_attention_forward
    monkeypatch.setattr(modeling_llama, "eager_attention_forward", sharper)
    with pytest.raises(ValueError, match="layer 0 has an attention function that computes"):
        TightCache(tiny_model())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_the_settings_are_those_that_release_0_1_0_derived(tmp_path, model_type, dtype):
    model = tiny_model(model_type).to(dtype)
    config, rotary = (
        model.config.get_text_config(),
        getattr(model.get_decoder(), "rotary_emb", None),
    )
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * 2
    window = getattr(config, "sliding_window", None)
    names = ["inv_freq" if hasattr(rotary, "inv_freq") else f"{kind}_inv_freq" for kind in kinds]
    released = tightkv.Cache(
        2,
        getattr(config, "num_key_value_heads", None) or 4,
        getattr(config, "head_dim", None) or 16,
        window=[window if kind == "sliding_attention" else None for kind in kinds],
        dtype="bfloat16" if dtype == torch.bfloat16 else "float16",
        rope=rotary and [tightkv.Rope(rotary.get_buffer(name).float()) for name in names],
        identity="x",
    )
    released.sequence().save(tmp_path / "then")
    TightCache(model, identity="x").save(tmp_path / "now")
    assert saved_keywords(tmp_path / "now") == saved_keywords(tmp_path / "then")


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
