"""A Transformers model's speed with each kind of cache."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import torch
from transformers import Cache, DynamicCache, DynamicLayer, PreTrainedModel, QuantizedCache

from tightkv._core import DEFAULT_POLICY
from tightkv._measure.timing import Contestant, Result, race
from tightkv.transformers import TightCache
from tightkv.transformers._keyword import passing
from tightkv.transformers._model import position_limit, text_config
from tightkv.transformers._prefill import prefill as read_prompt

_STEPS_PER_ROUND = 3


def decoding(model: PreTrainedModel, rounds: int) -> Iterator[list[Result]]:
    """The error is that of the first step's logits, against the stock cache's."""
    for tokens in (16, 16_000 if position_limit(model) >= 2**14 else 8000):
        with torch.no_grad():
            results = race("decoding", f"{tokens} tokens", _contestants(model, tokens), rounds)
        yield results


def prefill(model: PreTrainedModel, rounds: int) -> Iterator[list[Result]]:
    """What the default policy adds to reading a prompt."""
    tokens = _random_ids(model, min(8000, position_limit(model)))[0].tolist()
    makers: dict[str, Callable[[], Cache]] = {
        "tightkv int4": lambda: TightCache(model, format="int4"),
        f"tightkv int4 {DEFAULT_POLICY}": lambda: TightCache(
            model, format="int4", policy=DEFAULT_POLICY
        ),
        "stock cache": lambda: DynamicCache(config=model.config),
    }

    def reader(name: str, make: Callable[[], Cache]) -> Contestant:
        return Contestant(name, lambda _: read_prompt(model, make(), tokens), 0)

    readers = [reader(*entry) for entry in makers.items()]
    yield race("prefill", f"{len(tokens)} tokens", readers, max(1, rounds // 5))


def _random_ids(model: PreTrainedModel, tokens: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(text_config(model).vocab_size, (1, tokens), generator=generator)


def _contestants(model: PreTrainedModel, tokens: int) -> list[Contestant]:
    ids = _random_ids(model, tokens)
    stock, tight = DynamicCache(config=model.config), TightCache(model, format="int4")
    for cache in (stock, tight):
        read_prompt(model, cache, ids[0].tolist())
    stored: list[Any] = [x for x in stock.layers if getattr(x, "keys", None) is not None]
    caches: dict[str, tuple[Cache, int]] = {
        "stock cache": (stock, sum(layer.keys.nbytes + layer.values.nbytes for layer in stored)),
        "tightkv int4": (tight, tight.stats().bytes),
    }
    all_full = all(type(layer) is DynamicLayer for layer in stock.layers)  # It serves no others.
    if all_full and find_spec("optimum") and find_spec("optimum.quanto"):
        quantized = QuantizedCache("quanto", model.config, nbits=4)
        for layer, (keys, values, *_) in enumerate(stock):
            quantized.update(keys, values, layer)
        caches["QuantizedCache int4"] = (quantized, 0)  # It does not tell its size.

    def step(cache: Cache) -> torch.Tensor:
        logits: torch.Tensor = model(input_ids=ids[:, :1], **passing(cache)).logits
        return logits

    first = {name: step(cache) for name, (cache, _) in caches.items()}

    def contestant(name: str, cache: Cache, size: int) -> Contestant:
        error = float((first[name] - first["stock cache"]).norm() / first["stock cache"].norm())
        return Contestant(name, lambda _: step(cache), size, _STEPS_PER_ROUND, error)

    return [contestant(name, *entry) for name, entry in caches.items()]
