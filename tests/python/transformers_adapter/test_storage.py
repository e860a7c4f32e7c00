"""Saving a TightCache or a Context, and reusing prompts through a store."""

import io
import pickle
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import tightkv
from shrunken_models import shrunken_model
from tightkv.transformers import Context, ModelStore, TightCache
from tightkv.transformers._identity import model_identity
from tiny_models import CHECKED_TOKENS, byte_tokenizer, count_tokens, prose, random_ids, tiny_model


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
    embeddings = model.get_input_embeddings()(ids)
    model.generate(inputs_embeds=embeddings, past_key_values=TightCache(model, store=store))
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
    assert sum(counts) == 399 + 2 * 6 + 4  # The hit's first tokens are checked.


@pytest.mark.parametrize("policy", [None, "kvzip"])
def test_an_evicted_context_is_stored_whole(tmp_path, policy):
    model, tokenizer = tiny_model(), byte_tokenizer()
    counts = count_tokens(model)

    def read(sentences=20, **changes):
        counts.clear()
        options = {"format": "int4", "keep": 0.5, "policy": policy, "store": tmp_path} | changes
        return Context(model, tokenizer, prose(sentences), **options).cache.sequences[0].to_bytes()

    expected = read(store=None)
    assert (read(), sum(counts) > CHECKED_TOKENS) == (expected, True)
    assert (read(), sum(counts) > CHECKED_TOKENS) == (expected, False)
    for changes in [{"keep": 0.4}, {"policy": "knorm"}, {"recent": 64}, {"sentences": 21}]:
        assert read(**changes) != expected


def test_contexts_that_keep_everything_share_their_start():
    model, tokenizer = tiny_model(), byte_tokenizer()
    store = ModelStore(model, format="exact")
    expected = Context(model, tokenizer, prose(25), format="exact").ask("When?", 8)
    Context(model, tokenizer, prose(20), store=store)
    counts = count_tokens(model)
    context = Context(model, tokenizer, prose(25), store=store)
    assert sum(counts) < len(prose(25)) - len(prose(20)) + 64 + CHECKED_TOKENS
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


def test_a_row_that_is_saved_alone_knows_its_model(tmp_path):
    cache = TightCache(model := tiny_model())
    generate(model, random_ids(20), cache)
    cache.sequences[0].fork().save(tmp_path / "row")
    assert TightCache.load(model, tmp_path / "row").get_seq_length() == 25


def test_a_cache_filled_by_other_weights_is_not_saved_under_the_new_ones(tmp_path):
    model, ids = tiny_model(), random_ids(20)
    cache = TightCache(model, format="exact")
    generate(model, ids, cache)
    model.model.layers[0].self_attn.k_proj.weight *= 2
    with pytest.raises(ValueError, match="changed since it filled this cache"):
        cache.save(tmp_path / "a")
    assert_same_answer(generate(model, ids, cache), generate(model, ids, None))
    cache.save(tmp_path / "a")


def lora_model():
    config = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model(), config, adapter_name="a")
    model.add_adapter("b", config)
    return model.eval()


@pytest.mark.parametrize("sharing", ["a directory", "a ModelStore", "one cache"])
def test_each_adapter_gets_its_own_pages(tmp_path, sharing):
    def check():
        cache = first if sharing == "one cache" else TightCache(model, format="exact", store=store)
        assert_same_answer(generate(model, ids, cache), generate(model, ids, None))

    model, ids = lora_model(), random_ids(150)
    store = ModelStore(model, format="exact") if sharing == "a ModelStore" else tmp_path
    first = TightCache(model, format="exact", store=store)
    for adapter in "aba":
        model.set_adapter(adapter)
        counts = count_tokens(model)
        check()
    assert counts[0] < 64
    with model.disable_adapter():
        check()


@pytest.mark.parametrize("change", ["load_state_dict", "train"])
def test_a_model_that_changes_after_its_cache_is_made_leaves_the_store_sound(tmp_path, change):
    model, ids = tiny_model("gpt2", attn_pdrop=0), random_ids(150)
    cache = TightCache(model, format="exact", store=tmp_path)
    if change == "train":
        model.train()
    else:
        model.load_state_dict({name: 1.5 * x for name, x in model.state_dict().items()})
    generate(model, ids, cache)
    later = tiny_model("gpt2", attn_pdrop=0)
    found = generate(later, ids, TightCache(later, format="exact", store=tmp_path))
    assert_same_answer(found, generate(later, ids, None))


@pytest.mark.parametrize(
    ("options", "how"),
    [({"policy": "echo", "budget": 2048}, {}), ({}, {"prefill_chunk_size": 100})],
)
def test_each_turn_reuses_the_last_while_nothing_is_evicted(tmp_path, options, how):
    model, ids = tiny_model(), random_ids(300)
    for turn in range(3):
        expected, counts = generate(model, ids, None), count_tokens(model)
        cache = TightCache(model, format="exact", store=tmp_path, **options)
        assert_same_answer(generate(model, ids, cache, **how), expected)
        assert sum(counts) < 300 + 64 + 6
        ids = torch.cat([expected[0], random_ids(300, seed=turn + 1)], dim=1)


def test_a_system_prompt_is_stored_before_a_budget_evicts_from_it():
    model, system = tiny_model(), random_ids(140)
    store = ModelStore(model, policy="echo", budget=200, recent=16)
    for seed in (1, 2):
        cache = TightCache(model, store=store)
        generate(model, torch.cat([system, random_ids(600, seed=seed)], dim=1), cache)
        assert len(cache.sequences[0].read(0, 0)[0]) < 400
    assert store.stats().hit_tokens == 132


def test_salts_keep_prompts_apart():
    model, ids = tiny_model(), random_ids(100)
    store, hits = ModelStore(model), []
    for salt in ["a", "b", "a"]:
        generate(model, ids, TightCache(model, store=store, salt=salt))
        hits.append(store.stats().hits)
    assert hits == [0, 0, 1]
    assert store.get(ids[0], salt="b").length() == 68
    with pytest.raises(ValueError, match="no store"):
        TightCache(model, salt="a")


@pytest.mark.parametrize("model_type", ["qwen3_next", "falcon_h1", "jamba"])
@pytest.mark.parametrize("in_memory", [True, False])
def test_a_store_carries_a_recurrent_state(tmp_path, model_type, in_memory):
    model = shrunken_model(model_type)
    store = ModelStore(model, format="exact") if in_memory else tmp_path
    ids = random_ids(137, rows=2)
    mask = (torch.arange(137) >= torch.tensor([[0], [66]])).long()
    expected, counts = generate(model, ids, None, attention_mask=mask), count_tokens(model)
    for _ in range(2):
        counts.clear()
        cache = TightCache(model, format="exact", store=store)
        assert_same_answer(generate(model, ids, cache, attention_mask=mask), expected)
    assert sum(counts) == 5 + 3 + 2 * 5 + 2 * 4


def test_a_recurrent_state_is_stored_where_prompts_part():
    model, system = shrunken_model("lfm2"), random_ids(200)
    store = ModelStore(model, format="exact")
    for seed in (1, 2, 3):
        ids = torch.cat([system, random_ids(100, seed=seed)], dim=1)
        expected, counts = generate(model, ids, None), count_tokens(model)
        assert_same_answer(generate(model, ids, TightCache(model, store=store)), expected)
    assert sum(counts) == 300 - 196 + 5 + 4


def through_torch(cache):
    torch.save(cache, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [through_torch, lambda cache: pickle.loads(pickle.dumps(cache))])
@pytest.mark.parametrize("model_type", ["gemma2", "falcon_h1"])
def test_a_pickled_cache_goes_on_as_the_original_does(tmp_path, clone, model_type):
    model, ids = shrunken_model(model_type), random_ids(220, rows=2)
    cache = TightCache(model, format="int4", policy="h2o", budget=150, store=tmp_path)
    model(ids[:, :200], past_key_values=cache)
    twin = clone(cache)
    with pytest.raises(ValueError, match="pickled from another model"):
        generate(shrunken_model(model_type, rms_norm_eps=0.1), ids, twin)
    counts = count_tokens(model)
    assert all(map(torch.equal, generate(model, ids, twin), generate(model, ids, cache)))
    assert sum(counts) == 2 * 2 * 25


@pytest.mark.parametrize("url", ["folder", "redis://:sesame@127.0.0.1:1/0"])
def test_a_pickle_holds_no_salt_and_no_password(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    pytest.importorskip("redis")
    model, salt = tiny_model(), "sesame" if url == "folder" else None
    assert b"sesame" not in pickle.dumps(TightCache(model, store=url, salt=salt))
    store = ModelStore(model, url, salt=salt or "")
    assert b"sesame" not in pickle.dumps(TightCache(model, store=store))
    with pytest.raises(TypeError, match="would give away"):
        pickle.dumps(store)


FIRST_CACHES = """
import pickle, sys, torch
from pathlib import Path
from tiny_models import random_ids, tiny_model
from tightkv.transformers import TightCache

folder, ids = Path(sys.argv[1]), random_ids(100, seed=1)
makers = {
    "llama": lambda: TightCache(model, format="exact", store=folder / "store"),
    "olmo2": lambda: TightCache.load(model, folder / "saved"),
    "granite": lambda: pickle.loads((folder / "pickled").read_bytes()),
}
for model_type, make in makers.items():
    model = tiny_model(model_type)
    expected = model.generate(ids, max_new_tokens=8)
    assert torch.equal(model.generate(ids, past_key_values=make(), max_new_tokens=8), expected)
"""


def test_a_process_may_make_its_first_cache_inside_the_call_of_generate(tmp_path):
    def filled(model):
        model(random_ids(50), past_key_values=(cache := TightCache(model, format="exact")))
        return cache

    filled(tiny_model("olmo2")).save(tmp_path / "saved")
    (tmp_path / "pickled").write_bytes(pickle.dumps(filled(tiny_model("granite"))))
    folder = Path(__file__).parents[1]
    subprocess.run([sys.executable, "-c", FIRST_CACHES, tmp_path], cwd=folder, check=True)
    store = ModelStore(tiny_model(), tmp_path / "store", format="exact")
    assert store.get(random_ids(100, seed=1)[0]).length() == 68
