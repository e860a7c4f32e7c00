import pytest
import torch

from tightkv.transformers import ModelStore, TightCache
from tightkv.transformers._keyword import passing
from tiny_models import random_ids, tiny_model


@pytest.fixture
def model():
    """Its attention is sharp enough for some pages to get next to no weight."""
    model = tiny_model()
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight *= 100
    return model


def last_logits(model, cache):
    ids = random_ids(420)
    model(ids[:, :400], **passing(cache))
    return torch.cat([model(token, **passing(cache)).logits for token in ids[:, 400:].split(1, 1)])


@pytest.mark.parametrize(
    ("options", "skips"),
    [
        ({}, False),
        ({"format": "int4"}, True),
        ({"format": "int2", "value_format": "int3"}, True),
        ({"format": "int8", "value_format": "int4"}, False),
    ],
)
def test_it_is_on_at_four_bits_and_below(model, options, skips):
    default = last_logits(model, TightCache(model, **options))
    assert default.equal(last_logits(model, TightCache(model, skip_values=skips, **options)))
    other = last_logits(model, TightCache(model, skip_values=not skips, **options))
    assert not default.equal(other)


@pytest.mark.parametrize("skips", [False, True])
def test_a_store_and_a_loaded_cache_follow_the_choice(model, skips, tmp_path):
    options = {"format": "int4", "skip_values": skips}
    expected = last_logits(model, TightCache(model, **options))
    assert expected.equal(last_logits(model, TightCache(model, store=ModelStore(model, **options))))
    TightCache(model, format="int4").save(tmp_path / "empty")
    loaded = TightCache.load(model, tmp_path / "empty", skip_values=skips)
    assert expected.equal(last_logits(model, loaded))
