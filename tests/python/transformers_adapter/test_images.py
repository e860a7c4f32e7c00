"""Images: positions on three axes, tokens that see each other, and pages that are never mixed."""

import pytest
import torch

from census import answer, assert_same_answer
from shrunken_models import IMAGE, shrunken_model
from tightkv.transformers import ModelStore, TightCache
from tiny_models import count_tokens, random_ids

MODEL_TYPES = ["gemma3", "gemma4_unified", "llava", "mistral3", "paligemma", "qwen3_5", "qwen3_vl"]


def image_inputs(model, seeds):
    """The number of tokens that an image takes, and the model's inputs for these images."""

    def pixels(*shape):
        return torch.cat([torch.randn(shape, generator=torch.manual_seed(seed)) for seed in seeds])

    match model.config.model_type:
        case "gemma3":
            return 4, {"pixel_values": pixels(1, 3, 8, 8)}
        case "gemma4_unified":
            width = model.config.vision_config.model_patch_size**2 * 3
            places = torch.cartesian_prod(torch.arange(3), torch.arange(4)).expand(
                len(seeds), -1, -1
            )
            return 12, {"pixel_values": pixels(1, 12, width), "image_position_ids": places}
        case "llava":
            return 4, {"pixel_values": pixels(1, 3, 8, 8)}
        case "mistral3":
            sizes = torch.tensor([[16, 16]] * len(seeds))
            return 4, {"pixel_values": pixels(1, 3, 16, 16), "image_sizes": sizes}
        case "paligemma":
            return 16, {"pixel_values": pixels(1, 3, 8, 8)}
    grids = torch.tensor([[1, 6, 6]] * len(seeds))
    return 9, {"pixel_values": pixels(36, 3 * 2 * 2 * 2), "image_grid_thw": grids}


def with_image(model, before, after):
    return torch.cat(
        [before, torch.full((len(before), image_inputs(model, [0])[0]), IMAGE), after], 1
    )


def see(model, ids, seeds, cache=None, mask=None, **options):
    """As a processor gives it, the whole conversation comes with all of its images."""
    inputs = image_inputs(model, seeds)[1] if seeds else {}
    if model.config.model_type == "gemma3":
        inputs["token_type_ids"] = (ids == IMAGE).long()
    elif model.config.model_type == "paligemma":
        inputs["token_type_ids"] = torch.zeros_like(ids)
    elif model.config.model_type.startswith(("qwen", "gemma4")):
        inputs["mm_token_type_ids"] = (ids == IMAGE).long()
    return answer(model, ids, mask, cache, suppress_tokens=[IMAGE], **inputs, **options)


@pytest.fixture(params=["eager", "sdpa"])
def attention(request):
    return request.param


@pytest.fixture(params=MODEL_TYPES)
def model(request, attention):
    return shrunken_model(request.param, attention=attention)


def test_a_padded_chat_about_images_gives_the_stock_logits_after_save_and_load(tmp_path, model):
    def turn(ids, seeds):
        mask = (torch.arange(ids.shape[1]) >= torch.tensor([[0], [5]])).long()
        expected = see(model, ids, seeds, mask=mask)
        see(model, with_image(model, random_ids(3, 2), random_ids(1, 2)), [8, 9])  # Another user.
        cache = TightCache.load(model, tmp_path / "a")
        counts.clear()
        assert_same_answer(see(model, ids, seeds, cache, mask), expected)
        cache.save(tmp_path / "a")
        return expected[0]

    TightCache(model, format="exact").save(tmp_path / "a")
    counts = count_tokens(model)
    ids = turn(with_image(model, random_ids(12, 2), random_ids(20, 2, seed=1)), [0, 1])
    ids = turn(torch.cat([ids, random_ids(9, 2, seed=2)], 1), [0, 1])
    assert sum(counts) == 2 * 13 or model.config.model_type == "paligemma"  # Its prompt is a whole.
    turn(ids, [0, 2])
    turn(with_image(model, ids, random_ids(3, 2)), [0, 3, 1, 4])


def test_different_images_never_share_stored_pages(model):
    store = ModelStore(model, format="exact")
    ids = with_image(model, random_ids(12), random_ids(130, seed=1))
    counts, read = count_tokens(model), []
    for seed in (0, 1, 0):
        expected = see(model, ids, [seed])
        counts.clear()
        assert_same_answer(see(model, ids, [seed], TightCache(model, store=store)), expected)
        read.append(sum(counts))
    assert read[0] == read[1]
    assert read[2] < 64 or model.config.model_type == "paligemma"


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_vl"])
def test_a_later_turn_may_leave_out_the_images_unless_they_must_be_read_again(model_type):
    model = shrunken_model(model_type)
    cache = TightCache(model, format="exact")
    first = see(model, with_image(model, random_ids(12), random_ids(9, seed=1)), [0], cache)[0]
    ids = torch.cat([first, random_ids(5, seed=2)], 1)
    assert_same_answer(see(model, ids, [], cache), see(model, ids, [0]))
    ids[0, 3] += 1
    with pytest.raises(ValueError, match="images or embeddings that this call lacks"):
        see(model, ids, [], cache)


def test_plain_passes_go_on_from_their_own_image_whatever_the_model_saw_since():
    model = shrunken_model("qwen3_vl")
    ids = with_image(model, random_ids(12), random_ids(9, seed=1))
    inputs = image_inputs(model, [0])[1] | {"mm_token_type_ids": (ids == IMAGE).long()}
    cache = TightCache(model, format="exact")
    model(ids, past_key_values=cache, **inputs)
    expected = see(model, ids, [0])
    answer(model, random_ids(5))
    found = model(expected[0][:, -4:-3], past_key_values=cache).logits[:, 0]
    torch.testing.assert_close(found, expected[1][1], atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "how"),
    [
        ("gemma3", {"num_beams": 2}),
        *((x, {"prefill_chunk_size": 7}) for x in ("gemma3", "qwen3_5")),
    ],
)
def test_beams_and_chunks_work_with_an_image(model_type, how):
    model = shrunken_model(model_type, attention="sdpa")
    ids = with_image(model, random_ids(12), random_ids(30, seed=1))
    expected = see(model, ids, [0], num_beams=how.get("num_beams", 1))
    assert_same_answer(see(model, ids, [0], TightCache(model, format="exact"), **how), expected)


@pytest.mark.parametrize("model_type", ["mistral3", "qwen3_5", "qwen3_vl"])
def test_int4_and_a_budget_run_with_an_image(model_type):
    model = shrunken_model(model_type)
    ids = with_image(model, random_ids(12), random_ids(300, seed=1))
    cache = TightCache(model, format="int4", policy="echo", budget=100, recent=16, window=None)
    assert see(model, ids, [0], cache)[1].isfinite().all()
    assert len(cache.sequences[0].read(0, 0)[0]) < 250
