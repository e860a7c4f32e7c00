"""Every way of calling `generate` gives the stock cache's tokens."""

import copy

import pytest
import torch

from shrunken_models import shrunken_model
from tightkv.transformers import TightCache
from tightkv.transformers._keyword import passing
from tiny_models import count_tokens, random_ids, tiny_model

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


@pytest.mark.parametrize("mode", [*MODES, "assistant"])
@pytest.mark.parametrize("options", [{}, {"policy": "h2o"}], ids=str)
def test_each_mode_goes_on_from_a_filled_cache(model, mode, options):
    cache = TightCache(model, format="exact", **options)
    conversation = torch.cat([generate(model, random_ids(20), cache), random_ids(9, seed=1)], 1)
    how = MODES.get(mode) if mode in MODES else {"assistant_model": tiny_model(num_hidden_layers=1)}
    expected, lengths = generate(model, conversation, **how), count_tokens(model)
    assert torch.equal(generate(model, conversation, cache, **how), expected)
    assert lengths[0] < 3 * 35


def test_drafts_are_taken_back_from_a_recurrent_state():
    model, ids = shrunken_model("lfm2"), random_ids(40).repeat(1, 2)
    if getattr(model, "_is_stateful", False):
        pytest.skip("this release of Transformers refuses drafts for such models")
    found = generate(model, ids, TightCache(model, format="exact"), **MODES["prompt lookup"])
    assert torch.equal(found, generate(model, ids))


@pytest.mark.parametrize("model_type", ["falcon_h1", "qwen3_next"])
@pytest.mark.parametrize("mode", ["beams", "several samples"])
def test_beams_and_forks_carry_a_recurrent_state(model_type, mode):
    model = shrunken_model(model_type)
    cache, conversation = after_one_turn(model)
    expected = generate(model, conversation, **MODES[mode])
    for _ in range(2):
        assert torch.equal(generate(model, conversation, cache.fork(), **MODES[mode]), expected)


def test_a_checkpoint_saved_without_use_cache_gives_the_stock_tokens():
    model, ids = tiny_model(use_cache=False), random_ids(20)
    assert model.generation_config.use_cache is False
    cache = TightCache(model, format="exact")
    assert torch.equal(generate(model, ids, cache), generate(model, ids))
    assert cache.get_seq_length() == 35


def test_a_decoding_loop_of_ones_own_cannot_skip_tokens_that_differ():
    model = tiny_model()
    cache, _ = after_one_turn(model)
    with pytest.raises(ValueError, match="token 0 of the input"):
        model.prepare_inputs_for_generation(
            random_ids(40, seed=2), next_sequence_length=5, **passing(cache)
        )
