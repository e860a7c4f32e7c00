"""Eviction, budgets and endless streams, through a model."""

import numpy as np
import pytest
import torch

import tightkv
from snapshot_files import decode_summaries, kept_counts
from tightkv.transformers import Context, TightCache
from tiny_models import WINDOW, byte_tokenizer, prose, random_ids, tiny_model


@pytest.fixture
def model():
    return tiny_model()


def held(cache, row=0):
    sequence = cache.sequences[row]
    return [sequence.read(layer, head)[0] for layer in range(2) for head in range(2)]


def summaries(cache, row=0):
    return [len(lane[0]) for lane in decode_summaries(cache.sequences[row].to_bytes())]


def counts(cache, row=0):
    return np.array(kept_counts(cache.sequences[row].to_bytes()))


def mean_held(cache, row=0):
    return np.mean(counts(cache, row))


def test_evicting_frees_memory_in_every_row_and_positions_go_on(model):
    cache = TightCache(model, format="exact", policy="echo", recent=16)
    mask = (torch.arange(1000) >= torch.tensor([[0], [200]])).long()
    model(random_ids(1000, rows=2), mask, past_key_values=cache)
    before = cache.stats().bytes
    cache.evict(0.25)
    assert (mean_held(cache, 0), mean_held(cache, 1)) == (250, 200)
    assert cache.stats().bytes < 0.5 * before
    assert cache.get_seq_length() == 1000


def test_after_eviction_the_model_sees_the_survivors_where_they_were(model):
    ids = random_ids(201)
    policy = tightkv.Policy("streaming", summaries=0)
    cache = TightCache(model, format="exact", policy=policy, recent=0)
    model(ids[:, :200], past_key_values=cache)
    cache.evict(0.25)
    mask = torch.ones(1, 201, dtype=torch.long)
    mask[:, 4:154] = 0
    stock = model(ids[:, :200]).past_key_values
    expected = model(ids[:, 200:], mask, past_key_values=stock).logits
    actual = model(ids[:, 200:], past_key_values=cache).logits
    torch.testing.assert_close(actual, expected, atol=3e-4, rtol=0)


def test_layers_with_a_window_are_left_alone():
    model = tiny_model("gemma2")
    cache = TightCache(model, policy="echo", recent=0)
    model(random_ids(400), past_key_values=cache)
    cache.evict(0.25, share="head")
    assert [len(positions) for positions in held(cache)[:2]] == [WINDOW, WINDOW]
    assert list(counts(cache)[2:]) == [100, 100]


@pytest.mark.parametrize("keep", [0, 1.5, float("nan")])
def test_a_bad_fraction_is_refused_even_when_empty(model, keep):
    with pytest.raises(ValueError, match=f"keep is {keep}"):
        TightCache(model).evict(keep)


@pytest.mark.parametrize("policy", [None, "echo", "snapkv"])
@pytest.mark.parametrize("beams", [1, 2])
def test_a_budget_holds_through_chunked_prefill_and_decoding(model, policy, beams):
    cache = TightCache(model, format="int4", policy=policy, budget=100, recent=16)
    sizes = []
    with model.register_forward_hook(lambda *_: sizes.append(mean_held(cache))):
        options = {"prefill_chunk_size": 128, "max_new_tokens": 80, "num_beams": beams}
        model.generate(random_ids(700), past_key_values=cache, **options)
    assert cache.get_seq_length() == 779
    assert len(sizes) == 6 + 79
    assert max(sizes) <= 100 + 64


def test_protected_positions_outlive_a_budget(model):
    ids = random_ids(600)
    cache = TightCache(model, policy="streaming", budget=64, recent=16)
    model(ids[:, :30], past_key_values=cache)
    cache.sequences[0].protect(range(30))
    model.generate(ids, past_key_values=cache, max_new_tokens=2)
    assert all(list(positions[:30]) == list(range(30)) for positions in held(cache))
    assert mean_held(cache) <= 128


@pytest.mark.parametrize("cached", [0, 120])
def test_rejected_drafts_leave_no_trace_in_scores_or_evictions(model, cached):
    # The accepted tokens stay within the budget's limit of 128, and the rejected ones pass it.
    ids = random_ids(140)
    drafted, plain = (
        TightCache(model, format="exact", policy="h2o", budget=64, recent=8) for _ in range(2)
    )
    for cache in (drafted, plain) if cached else ():
        model(ids[:, :cached], past_key_values=cache)
    drafted.activate_past_recording()
    model(ids[:, cached:], past_key_values=drafted)
    assert mean_held(drafted) < 128
    drafted.crop(-15)
    model(ids[:, cached:125], past_key_values=plain)

    assert drafted.get_seq_length() == 125
    for actual, expected in zip(held(drafted), held(plain), strict=True):
        np.testing.assert_array_equal(actual, expected)
    scores = [cache.sequences[0].scores(1, 1) for cache in (drafted, plain)]
    np.testing.assert_allclose(*scores, rtol=1e-3)
    assert drafted.stats().sequences == 1


def test_prompt_lookup_with_a_policy_gives_the_stock_tokens(model):
    ids = random_ids(300)
    cache = TightCache(model, format="exact", policy="echo")
    lookup = {"prompt_lookup_num_tokens": 4, "max_matching_ngram_size": 1}
    actual = model.generate(ids, past_key_values=cache, max_new_tokens=30, **lookup)
    assert torch.equal(actual, model.generate(ids, max_new_tokens=30))
    assert cache.stats().sequences == 1


def test_prompt_lookup_stays_within_a_budget(model):
    cache = TightCache(model, format="int4", policy="echo", budget=64, recent=16)
    lookup = {"prompt_lookup_num_tokens": 4, "max_matching_ngram_size": 1}
    model.generate(random_ids(300), past_key_values=cache, max_new_tokens=100, **lookup)
    assert cache.get_seq_length() == 399
    assert mean_held(cache) <= 128


def test_a_window_with_shifted_sinks_generates_past_the_trained_length():
    model = tiny_model(num_hidden_layers=1, max_position_embeddings=32)
    cache = TightCache(model, format="exact", window=28, sinks=4, shift_sinks=True)
    options = {"max_new_tokens": 200, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(random_ids(20), past_key_values=cache, **options)
    visible = torch.cat([output.sequences[:, :4], output.sequences[:, -29:-1]], dim=1)
    torch.testing.assert_close(output.logits[-1], model(visible).logits[:, -1], atol=1e-3, rtol=0)


@pytest.mark.parametrize("window", [2048, 262144])
def test_a_window_that_holds_every_position_does_not_stop_eviction(window):
    model = tiny_model("phi3", sliding_window=window)
    cache = TightCache(model, recent=16)
    model(random_ids(2000), past_key_values=cache)
    cache.evict(0.25)
    assert mean_held(cache) == 500


def test_a_window_that_was_left_out_cannot_be_passed():
    model = tiny_model("mistral", sliding_window=64, max_position_embeddings=64)
    with pytest.raises(ValueError, match=r"65 tokens pass layer 0's window.*window=64"):
        model(random_ids(65), past_key_values=TightCache(model))


def test_eviction_says_so_where_every_layer_has_a_window():
    model = tiny_model("mistral")
    with pytest.warns(UserWarning, match="nothing can be evicted"):
        TightCache(model).evict(0.25)
    with pytest.warns(UserWarning, match="nothing can be evicted"):
        TightCache(model, budget=200)


@pytest.mark.parametrize(
    ("policy", "expected"), [("knorm", 32), (tightkv.Policy("knorm", summaries=3), 3)]
)
def test_a_policy_brings_summaries(model, policy, expected):
    cache = TightCache(model, policy=policy, recent=16)
    model(random_ids(1000), past_key_values=cache)
    cache.evict(0.25)
    assert summaries(cache) == [expected] * 4


@pytest.mark.parametrize(("tokens", "expected"), [(600, 600), (1023, 1023), (1024, 256)])
@pytest.mark.parametrize("policy", [None, "far_echo"])
def test_a_row_too_short_to_gain_from_eviction_stays_whole(model, policy, tokens, expected):
    cache = TightCache(model, policy=policy)
    model(random_ids(tokens), past_key_values=cache)
    cache.evict(0.2)
    assert mean_held(cache) == expected


def oldest_first(layer):
    return [-positions for positions in layer.positions]


def test_a_function_is_a_policy_of_a_cache_a_budget_and_a_context(model, tmp_path):
    ids, options = random_ids(400), {"policy": oldest_first, "recent": 16}
    evicted, bounded = TightCache(model, **options), TightCache(model, budget=100, **options)
    for cache in (evicted, bounded):
        model(ids, past_key_values=cache)
    evicted.evict(0.25)
    context = Context(model, byte_tokenizer(), prose(20)[:399], keep=0.25, **options)
    bounded.save(tmp_path / "cache")
    loaded = TightCache.load(model, tmp_path / "cache", policy=oldest_first)
    for cache in (evicted, bounded, context.cache, loaded):
        assert mean_held(cache) == 100
        assert all(list(positions[:60]) == list(range(60)) for positions in held(cache))


def test_a_function_that_fails_under_a_budget_undoes_the_pass(model):
    cache = TightCache(model, policy=lambda layer: 1 / 0, budget=100, recent=16)
    model(random_ids(50), past_key_values=cache)
    before = cache.sequences[0].to_bytes()
    with pytest.raises(RuntimeError, match="layer 0 with ZeroDivisionError"):
        model(random_ids(200), past_key_values=cache)
    assert (cache.get_seq_length(), cache.sequences[0].to_bytes()) == (50, before)


def test_a_store_does_not_take_one_functions_eviction_for_anothers(model, tmp_path):
    options = {"keep": 0.25, "recent": 16, "store": tmp_path}
    first, second = (
        Context(model, byte_tokenizer(), prose(20), policy=policy, **options)
        for policy in (oldest_first, lambda layer: layer.positions)
    )
    assert held(first.cache)[0][4] == 4
    assert held(second.cache)[0][4] > 400
