"""Tries TightCache on a tiny random model of every type that Transformers has, or of those named.

    python tests/python/census.py [--attention sdpa] [TYPE ...]

Each is served, refused, wrong, or left out because the stock model does not build or run so small.
The exit status is 1 if one is wrong.
"""

import argparse
import copy
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import transformers

import tightkv
from shrunken_models import CLASSES, shrunken_model
from tightkv.transformers import ModelStore, TightCache
from tightkv.transformers._keyword import passing
from tightkv.transformers._probe import layout_of
from tightkv.transformers._reuse import read
from tightkv.transformers._weightless import layout_from_config
from tiny_models import random_ids


def answer(model, ids, mask=None, cache=None, **options):
    """The sequences and the logits of a few greedy steps."""
    options = {"max_new_tokens": 4, **options, **({} if cache is None else passing(cache))}
    mask = torch.ones_like(ids) if mask is None else mask
    output = model.generate(
        ids, attention_mask=mask, return_dict_in_generate=True, output_logits=True, **options
    )
    return output.sequences, torch.stack(output.logits)


def assert_same_answer(found, expected):
    assert torch.equal(found[0], expected[0])
    assert (found[1] - expected[1]).norm() < 1e-3 * expected[1].norm()


def stock_turns(model):
    """Two turns of a padded batch, each with the answer of a fresh stock run."""
    ids, turns = random_ids(21, rows=2), []
    for _ in range(2):
        mask = (torch.arange(ids.shape[1]) >= torch.tensor([[0], [6]])).long()
        turns.append((ids, mask, answer(model, ids, mask)))
        ids = torch.cat([turns[-1][2][0], random_ids(70, rows=2, seed=1)], dim=1)
    return turns


def check_turns(model, turns):
    """The cache is saved and loaded after each."""
    cache = TightCache(model, format="exact")
    with tempfile.TemporaryDirectory() as folder:
        for ids, mask, expected in turns:
            assert_same_answer(answer(model, ids, mask, cache), expected)
            cache.save(Path(folder, "cache"))
            cache = TightCache.load(model, Path(folder, "cache"))


def check_reading(model, expected):
    """As a `Context` and a store do it: in chunks, and partly without the output layer."""
    ids, store = random_ids(150), ModelStore(model, format="exact")
    read(model, cache := TightCache(model, store=store), ids[0, :100].tolist())
    assert_same_answer(answer(model, ids, cache=cache, prefill_chunk_size=20), expected)
    assert_same_answer(answer(model, ids, cache=TightCache(model, store=store)), expected)


def check_int8(model):
    """Without exact recent tokens, so that the last ones attend to sealed pages."""
    ids, cache = random_ids(150), TightCache(model, format="int8", recent=0)
    found, expected = (
        answer(model, ids, cache=x, max_new_tokens=1, prefill_chunk_size=size)[1]
        for x, size in ((cache, 140), (None, None))
    )
    assert (found - expected).norm() < 0.25 * expected.norm()


def check_rope(model, distance=300):
    """Keys computed at later positions, and moved down by the core, are those computed there."""
    ids, caches = random_ids(1), [TightCache(model, format="exact") for _ in range(2)]
    layers = {i: x for i, x in enumerate(layout_of(model).attention) if x.rope is not None}
    for cache, start in zip(caches, (0, distance), strict=True) if layers else ():
        model(input_ids=ids, position_ids=torch.tensor([[start]]), **passing(cache))
    for number, layer in layers.items():
        near, far = (cache.sequences[0].read(number, 0)[1] for cache in caches)
        options = {"format": "exact", "dtype": "float32", "rope": layer.rope}
        sequence = tightkv.Cache(1, 1, far.shape[-1], **options).sequence()
        keys = np.pad(far[:, None], [(distance, 0), (0, 0), (0, 0)])
        sequence.append(0, keys, keys)
        sequence.remove(0, distance, close_gap=True)
        assert np.linalg.norm(sequence.read(0, 0)[1] - near) <= 2e-3 * np.linalg.norm(near)


def check_shapes_without_weights(model):
    """What `tightkv size` goes by."""
    found, expected = (
        layout.core_options({"rope": None, "dtype": "float16"})
        for layout in (layout_from_config(copy.deepcopy(model.config)), layout_of(model))
    )
    assert found == expected


def families(model):
    layout = layout_of(model)
    layers = layout.attention
    features = {
        "sliding": any(layer.window and not layer.chunked for layer in layers),
        "chunked": any(layer.chunked for layer in layers),
        "recurrent": layout.recurrent_shapes,
        "one-by-one": layout.one_by_one,
        "shared": any(layer.shared for layer in layers),
        "latent": any(layer.latent for layer in layers),
        "multimodal": model.config.get_text_config(decoder=True) is not model.config,
        "unknown-rope": any(layer.rope is None for layer in layers),
    }
    return " ".join(name for name, has in features.items() if has) or "plain"


def verdict(model_type, attention="eager"):
    try:
        model = shrunken_model(model_type, attention=attention)
        turns = stock_turns(model)
        long_answer = answer(model, random_ids(150))
        assert all(turn[2][1].isfinite().all() for turn in turns), "its logits are not finite"
    except Exception as error:
        return "left out", repr(error)
    try:
        TightCache(model)
    except ValueError as error:
        return "refused", str(error).partition("model: ")[2]
    try:
        check_turns(model, turns)
        check_reading(model, long_answer)
        check_int8(model)
        check_rope(model)
        check_shapes_without_weights(model)
    except Exception as error:
        if isinstance(error, ValueError) and str(error).endswith("use a stock cache"):
            return "refused", str(error)
        return "wrong", f"{traceback.extract_tb(error.__traceback__)[1].name}: {error!r}"
    return "served", families(model)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    parser = argparse.ArgumentParser()
    parser.add_argument("--attention", choices=["eager", "sdpa"], default="eager")
    parser.add_argument("types", nargs="*", default=sorted(CLASSES))
    arguments, counts = parser.parse_args(), Counter()
    for name in arguments.types:
        result, detail = verdict(name, arguments.attention)
        counts[result] += 1
        print(f"{name:<32}{result:<10}{detail:.200}", flush=True)
    print(f"Transformers {transformers.__version__}:", dict(counts))
    sys.exit(counts["wrong"] > 0)
