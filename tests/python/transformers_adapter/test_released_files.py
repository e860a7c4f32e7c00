"""What a release wrote opens in every later one. See tests/data/snapshots/README.md."""

import pickle
import shutil

import pytest

from reference import error
from released_files import (
    CONTEXT_OPTIONS,
    QUESTION,
    STORES,
    TEXT,
    VERSION_1,
    VERSION_2,
    first_logits,
    latent_model,
    model_and_tokenizer,
    next_logits,
    read_rows,
)
from tightkv.transformers import Context, ModelStore, TightCache
from tiny_models import CHECKED_TOKENS, count_tokens

each_version = pytest.mark.parametrize("folder", [VERSION_1, VERSION_2], ids=["v1", "v2"])


def assert_goes_on_as_it_did(folder, model, context):
    logits, answer = read_rows(folder / "context/context.txt")
    assert error(next_logits(model, context), logits) < 0.02
    assert list(context.ask(QUESTION, 3).encode()) == answer.tolist()


@each_version
def test_a_saved_context_knows_its_model_and_answers_as_it_did(folder, isa):
    model, tokenizer = model_and_tokenizer()
    context = Context.load(model, tokenizer, folder / "context/context.safetensors")
    assert_goes_on_as_it_did(folder, model, context)


@each_version
def test_a_stored_context_is_not_read_again(folder, tmp_path):
    model, tokenizer = model_and_tokenizer()
    store = shutil.copytree(folder / "context/store", tmp_path / "store")
    counts = count_tokens(model)
    context = Context(model, tokenizer, TEXT, store=store, **CONTEXT_OPTIONS)
    assert sum(counts) <= CHECKED_TOKENS
    assert_goes_on_as_it_did(folder, model, context)


@pytest.mark.parametrize("name", STORES)
def test_a_store_under_older_keys_is_still_a_hit(name, tmp_path):
    window, options = STORES[name]
    model, _ = model_and_tokenizer(window)
    store, counts = shutil.copytree(VERSION_2 / name, tmp_path / name), count_tokens(model)
    for tokens, expected in zip((110, 75), read_rows(VERSION_2 / f"{name}.txt"), strict=True):
        counts.clear()
        found = first_logits(model, TightCache(model, store=store, **options), tokens)
        assert sum(counts) <= tokens - 64 + CHECKED_TOKENS
        assert error(found, expected) < (0.06 if window else 0.02)  # Those are rounded again.


@pytest.mark.parametrize("how", ["pickle", "load", "load for a store"])
def test_a_cache_with_a_budget_goes_on_as_it_did(how):
    model, _ = model_and_tokenizer()
    if how == "pickle":
        cache = pickle.loads((VERSION_2 / "budget.pickle").read_bytes())
    else:
        store = None if how == "load" else ModelStore(model, **STORES["budget"][1] | {"budget": 40})
        cache = TightCache.load(model, VERSION_2 / "budget.safetensors", store=store)
    [expected] = read_rows(VERSION_2 / "budget.pickle.txt")
    assert error(first_logits(model, cache, 120), expected) < 0.02


@pytest.mark.parametrize("how", ["pickle", "load"])
def test_a_latent_that_was_saved_twice_over_goes_on_as_it_did(how):
    model, folder = latent_model(), VERSION_2 / "latent"
    if how == "pickle":
        cache = pickle.loads((folder / "budget.pickle").read_bytes())
    else:
        cache = TightCache.load(model, folder / "budget.safetensors")
    [expected] = read_rows(folder / "budget.pickle.txt")
    assert error(first_logits(model, cache, 120), expected) < 0.02


def test_a_latent_that_was_stored_twice_over_is_still_a_hit(tmp_path):
    model, (_, tokenizer) = latent_model(), model_and_tokenizer()
    folder = shutil.copytree(VERSION_2 / "latent", tmp_path / "latent")
    expected, counts = first_logits(model, TightCache(model)), count_tokens(model)
    found = first_logits(model, TightCache(model, store=folder / "store", recent=0))
    assert sum(counts) <= 110 - 64 + CHECKED_TOKENS
    assert error(found, expected) < 0.06

    counts.clear()
    stored = Context(model, tokenizer, TEXT, store=folder / "context/store", **CONTEXT_OPTIONS)
    assert sum(counts) <= CHECKED_TOKENS
    for context in stored, Context.load(model, tokenizer, folder / "context/context.safetensors"):
        assert_goes_on_as_it_did(folder, model, context)
