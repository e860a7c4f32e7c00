"""A Transformers model's decoding speed with each kind of cache."""

from collections.abc import Iterator
from importlib.util import find_spec

import torch
from transformers import Cache, DynamicCache, PreTrainedModel, QuantizedCache

from tightkv._benchmark.timing import Contestant, Result, race
from tightkv.transformers import TightCache
from tightkv.transformers._keyword import passing

_STEPS_PER_ROUND = 3
_CHUNK = 512


def decoding(model: PreTrainedModel, rounds: int) -> Iterator[list[Result]]:
    """The error is that of the first step's logits, against the stock cache's."""
    for tokens in (16, 8000):
        with torch.no_grad():
            results = race("model", f"{tokens} tokens", _contestants(model, tokens), rounds)
        yield results


def _contestants(model: PreTrainedModel, tokens: int) -> list[Contestant]:
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (1, tokens), generator=generator)
    stock, tight = DynamicCache(config=model.config), TightCache(model, format="int4")
    for cache in (stock, tight):
        for chunk in ids.split(_CHUNK, dim=1):
            model(chunk, logits_to_keep=1, **passing(cache))
    caches: dict[str, tuple[Cache, int]] = {
        "stock cache": (stock, sum(keys.nbytes + values.nbytes for keys, values, *_ in stock)),
        "tightkv int4": (tight, tight.stats().bytes),
    }
    if find_spec("optimum") is not None and find_spec("optimum.quanto") is not None:
        quantized = QuantizedCache("quanto", model.config, nbits=4)
        for layer, (keys, values, *_) in enumerate(stock):
            quantized.update(keys, values, layer)
        caches["QuantizedCache int4"] = (quantized, 0)  # It does not tell its size.

    def step(cache: Cache) -> torch.Tensor:
        logits: torch.Tensor = model(ids[:, :1], **passing(cache)).logits
        return logits

    first = {name: step(cache) for name, (cache, _) in caches.items()}

    def contestant(name: str, cache: Cache, size: int) -> Contestant:
        error = float((first[name] - first["stock cache"]).norm() / first["stock cache"].norm())
        return Contestant(name, lambda _: step(cache), size, _STEPS_PER_ROUND, error)

    return [contestant(name, *entry) for name, entry in caches.items()]
