"""Eviction policies that are written in Python."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tightkv import _convert

_Floats = NDArray[np.float32]


@dataclass(frozen=True)
class LayerTokens:
    """What a policy's function scores. Each list has an array for each KV head, oldest token first.

    Heads may hold different numbers of tokens, once some have been evicted.
    """

    index: int
    """Among the cache's layers."""
    positions: list[NDArray[np.int64]]
    """[tokens]"""
    keys: list[_Floats]
    """[tokens, head_dim]"""
    values: list[_Floats]
    """[tokens, value_dim]"""
    queries: list[_Floats]
    """[the last 64 tokens or fewer, query heads of the group, a query's channels], scaled to give
    logits."""


PolicyFunction = Callable[[LayerTokens], Iterable[ArrayLike]]


@dataclass(frozen=True)
class FunctionScorer:
    """Stands between the core, whose arrays are flat, and a function."""

    function: PolicyFunction
    head_dims: list[int]
    value_dims: list[int | None]
    latents: list[bool]

    def __call__(
        self,
        layer: int,
        group: int,
        heads: list[tuple[NDArray[np.int64], _Floats, _Floats, _Floats]],
    ) -> list[_Floats]:
        positions, keys, values, queries = zip(*heads, strict=True)
        head_dim = self.head_dims[layer]
        value_dim = self.value_dims[layer] or head_dim
        query_dim = head_dim + value_dim if self.latents[layer] else head_dim
        tokens = LayerTokens(
            layer,
            list(positions),
            [rows.reshape(-1, head_dim) for rows in keys],
            [rows.reshape(-1, value_dim) for rows in values],
            [rows.reshape(-1, group, query_dim) for rows in queries],
        )
        try:
            result = self.function(tokens)
            scores = list(result) if isinstance(result, Iterable) else None
        except Exception as error:
            raise RuntimeError(f"the policy failed on layer {layer} with {error!r}") from error
        if scores is None:
            raise ValueError(
                f"the policy returned {result!r:.80} for layer {layer}; "
                "return an array of scores for each KV head"
            )
        return [
            _convert.reals(f"the policy's result for head {head} of layer {layer}", own)
            for head, own in enumerate(scores)
        ]
