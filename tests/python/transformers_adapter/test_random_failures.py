"""A random call that fails at a random point leaves the cache bit for bit as it was."""

import itertools
import random

import pytest
import torch

from shrunken_models import shrunken_model
from tightkv.transformers import TightCache
from tiny_models import random_ids


def contents(cache):
    state = cache._batch.state
    return [
        (
            rows.history.tobytes(),
            rows.offsets.tobytes(),
            [sequence.to_bytes() for sequence in rows.sequences],
            [tensor.numpy().tobytes() for tensor in rows.recurrent.values()],
        )
        for rows in (state.rows, *state.checkpoints)
    ], state.drafting


def random_call(rng, model, cache):
    held = torch.from_numpy(cache._batch.rows.history[:1].copy()).view(1, -1)
    new = random_ids(rng.choice([1, 5, 70, 200]), seed=rng.randrange(3))
    prompt = torch.cat([held[:, : rng.choice([0, 30, 10**6, 10**6])], new], 1)
    how = rng.choice(
        [
            {},
            {"prefill_chunk_size": 50},
            {"output_attentions": True},
            {"prompt_lookup_num_tokens": 3},
        ]
    )
    return rng.choice(
        [
            *[lambda: model.generate(prompt, past_key_values=cache, max_new_tokens=4, **how)] * 4,
            lambda: model(new, past_key_values=cache),
            lambda: cache.crop(-min(rng.choice([1, 80]), held.shape[1])),
            lambda: cache.evict(0.5, share=rng.choice([None, "nobody"])),
            lambda: cache.remove(5, 25),
        ]
    )


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "falcon_h1"])
@pytest.mark.parametrize("options", [{}, {"budget": 100}, {"max_bytes": 150_000}])
@pytest.mark.parametrize("has_store", [False, True])
def test_a_call_commits_or_leaves_no_trace(tmp_path, model_type, options, has_store):
    def fail_in_time(*_):
        if next(countdown) == 0:
            raise rng.choice([KeyboardInterrupt, RuntimeError])

    model, rng, failures = shrunken_model(model_type), random.Random(0), 0
    store = tmp_path if has_store else None
    cache = TightCache(model, format="int4", recent=8, store=store, **options)
    for module in model.model.layers[1], model.lm_head:
        module.register_forward_pre_hook(fail_in_time)
    for _ in range(40):
        before, countdown = contents(cache), itertools.count(-rng.randrange(16))
        try:
            random_call(rng, model, cache)()
        except (KeyboardInterrupt, MemoryError, RuntimeError, ValueError):
            failures += 1
            assert contents(cache) == before
    assert 5 <= failures <= 35
