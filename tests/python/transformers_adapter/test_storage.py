"""Saving a TightCache or a Context, and reusing prompts through a store."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import tightkv
from tightkv.transformers import Context, ModelStore, TightCache
from tightkv.transformers._identity import model_identity
from tiny_models import byte_tokenizer, prose, random_ids, tiny_model


def count_tokens(model):
    """A list that grows by the number of tokens in each forward pass."""
    counts = []
    embeddings = model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    return counts


def generate(model, ids, cache, **options):
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 6, **options}
    output = model.generate(
        ids, past_key_values=cache, return_dict_in_generate=True, output_logits=True, **options
    )
    return output.sequences, torch.stack(output.logits)


def assert_same_answer(found, expected):
    assert torch.equal(found[0], expected[0])
    torch.testing.assert_close(found[1], expected[1], atol=2e-3, rtol=0)


def test_identity_follows_the_weights_and_the_configuration_and_nothing_else(tmp_path):
    model = tiny_model()
    identity = model_identity(model)
    model.save_pretrained(tmp_path)
    TightCache(model)
    assert model_identity(model) == model_identity(AutoModelForCausalLM.from_pretrained(tmp_path))
    assert model_identity(model) == identity != model_identity(tiny_model(rms_norm_eps=1e-3))
    model.model.layers[1].mlp.up_proj.weight[3, 5] += 1e-6
    nudged = model_identity(model)
    model.model.layers[0].mlp.up_proj.weight.data *= 2
    assert len({identity, nudged, model_identity(model)}) == 3


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_a_padded_batch_saves_and_loads(tmp_path, model_type):
    model, ids = tiny_model(model_type), random_ids(301, rows=2)
    mask = torch.ones_like(ids)
    mask[1, :40] = 0
    cache = TightCache(model, format="int3", policy="h2o", budget=150)
    model(ids[:, :-1], attention_mask=mask[:, :-1], past_key_values=cache)
    cache.save(tmp_path / "a")
    loaded = TightCache.load(model, tmp_path / "a")
    found, expected = (generate(model, ids, c, attention_mask=mask) for c in (loaded, cache))
    assert all(map(torch.equal, found, expected))
    with pytest.raises(tightkv.SnapshotError, match="2 rows"):
        Context.load(model, byte_tokenizer(), tmp_path / "a")


def test_another_model_or_format_is_refused(tmp_path):
    model = tiny_model()
    TightCache(model).save(tmp_path / "a")
    assert TightCache.load(model, tmp_path / "a").get_seq_length() == 0
    with pytest.raises(tightkv.SnapshotError, match="format"):
        TightCache.load(model, tmp_path / "a", format="int2")
    model.model.norm.weight[0] = 2
    with pytest.raises(tightkv.SnapshotError, match="identity"):
        TightCache.load(model, tmp_path / "a")


def test_a_context_saves_and_loads(tmp_path):
    model, tokenizer = tiny_model(), byte_tokenizer()
    context = Context(model, tokenizer, prose(30), format="int4", keep=0.3)
    context.save(tmp_path / "a")
    loaded = Context.load(model, tokenizer, tmp_path / "a")
    assert loaded.ask("When?", 8) == context.ask("When?", 8)
    assert loaded.stats().bytes == context.stats().bytes


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma3", "mistral"])
def test_generate_computes_only_what_is_new(tmp_path, model_type):
    model = tiny_model(model_type)
    first = random_ids(700)
    second = torch.cat([first[:, :530], random_ids(30, seed=1)], dim=1)
    expected = [generate(model, ids, None) for ids in (first, second)]
    counts = count_tokens(model)
    for ids, answer, most in zip((first, second), expected, (705, 30 + 64 + 5), strict=True):
        counts.clear()
        cache = TightCache(model, format="exact", store=tmp_path)
        assert_same_answer(generate(model, ids, cache), answer)
        assert sum(counts) <= most


def test_answers_are_stored_too_turn_after_turn():
    model = tiny_model()
    store = ModelStore(model, format="int4")
    cache, ids = TightCache(model, store=store), random_ids(60)
    for turn in range(2):
        ids = torch.cat([generate(model, ids, cache, max_new_tokens=40)[0], random_ids(1)], dim=1)
        assert store.get(ids[0]).length() == [68, 132][turn]


def test_padded_rows_and_beams_hit_on_their_own():
    model, ids = tiny_model(), random_ids(200, rows=3)
    ids[1, 50:] = ids[0, :150]
    mask = torch.ones_like(ids)
    mask[1, :50] = mask[2, :199] = 0
    store = ModelStore(model, format="exact")
    options = {"attention_mask": mask, "num_beams": 2}
    expected = generate(model, ids, None, **options)
    assert_same_answer(generate(model, ids, TightCache(model, store=store), **options), expected)
    assert store.stats().hit_tokens == 132


def test_input_that_its_ids_do_not_describe_bypasses_the_store():
    model, ids = tiny_model(), random_ids(100)
    store = ModelStore(model)
    shifted = torch.arange(100)[None] + 9
    cache = TightCache(model, store=store)
    output, _ = generate(model, ids, cache, position_ids=shifted)
    generate(model, output, cache)
    ids[0, 5] = model.generation_config.pad_token_id
    generate(model, ids, TightCache(model, store=store), attention_mask=None)
    assert store.stats() == tightkv.PrefixStats(0, 0, 0, 0)


def test_prompt_lookup_still_works_and_stores(tmp_path):
    model, ids = tiny_model(), random_ids(50).repeat(1, 2)
    store = ModelStore(model, tmp_path, format="exact")
    for _ in range(2):
        found = generate(model, ids, TightCache(model, store=store), prompt_lookup_num_tokens=3)
        assert torch.equal(found[0], generate(model, ids, None)[0])
    assert store.get(ids[0]).length() == 68


def test_a_cache_with_a_budget_is_reused_whole(tmp_path):
    model, ids = tiny_model(), random_ids(400)
    counts = count_tokens(model)
    miss, hit = (
        generate(model, ids, TightCache(model, policy="h2o", budget=150, store=tmp_path))
        for _ in range(2)
    )
    assert all(map(torch.equal, miss, hit))
    assert sum(counts) == 399 + 2 * 6


@pytest.mark.parametrize("policy", [None, "kvzip"])
def test_an_evicted_context_is_stored_whole(tmp_path, policy):
    model, tokenizer = tiny_model(), byte_tokenizer()
    counts = count_tokens(model)

    def read(sentences=20, **changes):
        counts.clear()
        options = {"format": "int4", "keep": 0.5, "policy": policy, "store": tmp_path} | changes
        return Context(model, tokenizer, prose(sentences), **options).cache.sequences[0].to_bytes()

    expected = read(store=None)
    assert (read(), bool(counts)) == (expected, True)
    assert (read(), bool(counts)) == (expected, False)
    for changes in [{"keep": 0.4}, {"policy": "knorm"}, {"recent": 64}, {"sentences": 21}]:
        assert read(**changes) != expected


def test_contexts_that_keep_everything_share_their_start():
    model, tokenizer = tiny_model(), byte_tokenizer()
    store = ModelStore(model, format="exact")
    expected = Context(model, tokenizer, prose(25), format="exact").ask("When?", 8)
    Context(model, tokenizer, prose(20), store=store)
    counts = count_tokens(model)
    context = Context(model, tokenizer, prose(25), store=store)
    assert sum(counts) < len(prose(25)) - len(prose(20)) + 64
    assert context.ask("When?", 8) == expected


def test_a_store_for_other_settings_is_refused():
    model = tiny_model()
    store = ModelStore(model, format="int4")
    with pytest.raises(ValueError, match="format is 'int8'"):
        TightCache(model, format="int8", store=store)
    with pytest.raises(ValueError, match="identity"):
        TightCache(tiny_model(rms_norm_eps=1e-3), store=store)
    with pytest.raises(TypeError, match="ModelStore"):
        TightCache(model, store=tightkv.PrefixStore(tightkv.Cache(1, 1, 8)))
