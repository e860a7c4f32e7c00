"""Every way of calling `generate` gives the stock cache's tokens."""

import copy

import pytest
import torch

from tightkv.transformers import TightCache
from tightkv.transformers._keyword import passing
from tiny_models import random_ids, tiny_model

MODES = {
    "greedy": {},
    "sampled": {"do_sample": True, "top_k": 20},
    "several samples": {"do_sample": True, "num_return_sequences": 3},
    "beams": {"num_beams": 3},
    "chunked prefill": {"prefill_chunk_size": 13},  # The last chunk is one token.
    "prompt lookup": {"prompt_lookup_num_tokens": 4, "max_matching_ngram_size": 1},
}


@pytest.fixture(params=["llama", "gemma2"])
def model(request):
    return tiny_model(request.param)


def generate(model, ids, cache=None, **options):
    torch.manual_seed(0)
    options.setdefault("attention_mask", torch.ones_like(ids))
    return model.generate(ids, past_key_values=cache, max_new_tokens=16, **options)


def after_one_turn(model):
    """A cache that has been through a turn, and the conversation with the next one added."""
    cache = TightCache(model, format="exact")
    first_turn = generate(model, random_ids(20), cache)
    return cache, torch.cat([first_turn, random_ids(9, seed=1)], dim=1)


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_gives_the_stock_tokens(model, mode):
    ids = random_ids(144)
    expected = generate(model, ids, **MODES[mode])
    cache = TightCache(model, format="exact")
    assert torch.equal(generate(model, ids, cache, **MODES[mode]), expected)
    assert cache.get_seq_length() == expected.shape[1] - 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_runs_on_sealed_pages_in_each_type(mode, dtype):
    model = tiny_model(dtype=dtype)
    cache = TightCache(model, format="int4", recent=0)
    options = {"output_logits": True, "return_dict_in_generate": True, **MODES[mode]}
    output = generate(model, random_ids(144), cache, **options)
    assert all(logits.isfinite().all() for logits in output.logits)
    assert {sequence.length() for sequence in cache.sequences} == {144 + 15}


def test_the_cache_may_go_by_this_releases_own_keyword(model):
    ids, cache = random_ids(20), TightCache(model, format="exact")
    actual = model.generate(ids, max_new_tokens=16, **passing(cache))
    assert torch.equal(actual, generate(model, ids))
    assert cache.get_seq_length() == 35


def test_an_assistant_model_gives_the_stock_tokens(model):
    ids, assistant = random_ids(30), tiny_model(num_hidden_layers=1)
    expected = generate(model, ids)
    cache = TightCache(model, format="exact")
    assert torch.equal(generate(model, ids, cache, assistant_model=assistant), expected)


@pytest.mark.parametrize("mode", ["beams", "chunked prefill"])
def test_a_padded_batch_gives_the_stock_tokens(model, mode):
    ids = random_ids(40, rows=2)
    mask = (torch.arange(40) >= torch.tensor([[0], [30]])).long()  # Whole chunks are padding.
    options = {"attention_mask": mask, **MODES[mode]}
    expected = generate(model, ids, **options)
    assert torch.equal(generate(model, ids, TightCache(model, format="exact"), **options), expected)


def test_embeddings_can_stand_for_the_prompt(model):
    options = {"inputs_embeds": model.get_input_embeddings()(random_ids(20)), "max_new_tokens": 8}
    expected = model.generate(**options)
    cache = TightCache(model, format="exact")
    assert torch.equal(model.generate(past_key_values=cache, **options), expected)


@pytest.mark.parametrize("mode", ["greedy", "several samples", "beams"])
def test_a_second_turn_continues_from_the_cache(model, mode):
    cache, conversation = after_one_turn(model)
    expected = generate(model, conversation, **MODES[mode])
    assert torch.equal(generate(model, conversation, cache, **MODES[mode]), expected)


def test_a_second_turn_may_be_only_its_new_tokens_with_a_full_mask(model):
    cache, conversation = after_one_turn(model)
    seen = cache.get_seq_length()
    mask = torch.ones_like(conversation)
    actual = generate(model, conversation[:, seen:], cache, attention_mask=mask)
    assert torch.equal(actual, generate(model, conversation)[:, seen:])


def test_a_second_turn_may_be_padded_too():
    model, mask = tiny_model(), torch.tensor([[1] * 10, [0] * 4 + [1] * 6])
    cache = TightCache(model, format="exact")
    first_turn = generate(model, random_ids(10, rows=2), cache, attention_mask=mask)
    conversation = torch.cat([first_turn, random_ids(10, rows=2, seed=1)], dim=1)
    mask = torch.cat([mask, torch.ones(2, 16, dtype=torch.long), mask.flip(0)], dim=1)
    expected = generate(model, conversation, attention_mask=mask)
    assert torch.equal(generate(model, conversation, cache, attention_mask=mask), expected)


def test_a_copy_of_a_cache_reuses_a_prompt_and_leaves_the_original(model):
    cache, conversation = after_one_turn(model)
    seen, expected = cache.get_seq_length(), generate(model, conversation)
    for _ in range(2):
        assert torch.equal(generate(model, conversation, copy.deepcopy(cache)), expected)
    assert cache.get_seq_length() == seen


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ids: ids[:, :35], "has 35 tokens, but the cache has already seen 35"),
        (lambda ids: ids[:, 35:], "has 10 tokens, but the cache has already seen 35"),
        (lambda ids: random_ids(50, seed=2), "token 0 of the input"),
        (lambda ids: ids.index_fill(1, torch.tensor([7]), 256), "token 7 of the input is 256"),
    ],
    ids=["nothing new", "only the new tokens", "a longer new turn alone", "an edited past"],
)
def test_input_that_does_not_extend_the_cache_is_refused(change, message):
    model = tiny_model()
    cache, conversation = after_one_turn(model)
    with pytest.raises(ValueError, match=message):
        generate(model, change(conversation), cache)
    assert torch.equal(generate(model, conversation, cache), generate(model, conversation))


@pytest.mark.parametrize("mode", ["chunked prefill", "prompt lookup"])
def test_a_mode_that_feeds_cached_tokens_again_never_stores_them_twice(model, mode):
    # Whether these modes skip the cached tokens depends on the release of Transformers.
    cache, conversation = after_one_turn(model)
    refusal = "stored twice"
    try:
        actual = generate(model, conversation, cache, **MODES[mode])
    except ValueError as error:
        refusal = str(error)
        actual = generate(model, conversation, cache)
    assert "stored twice" in refusal
    assert torch.equal(actual, generate(model, conversation))
