"""Evicts one cache to smaller and smaller fractions, so that a text is read once for them all."""

import numpy as np
import numpy.typing as npt
from transformers import PreTrainedModel

from tightkv.transformers import TightCache
from tightkv.transformers._batch import batch_of
from tightkv.transformers._chat import ChatFormat
from tightkv.transformers._kvzip import Scores
from tightkv.transformers._replaying import replaying_policy

# [layer][head][token held]; empty for a layer with a window.
Positions = list[list[npt.NDArray[np.int64]]]


class Thinner:
    """Scores the whole cache once, so each step keeps what evicting in one go would have."""

    def __init__(
        self, model: PreTrainedModel, chat: ChatFormat, cache: TightCache, policy: str | None
    ) -> None:
        self._cache = cache
        self._tokens = _count(held_positions(cache))
        replaying = replaying_policy(policy)
        self._share = replaying.share if replaying else None
        self._scores = replaying.scores(model, chat, cache, None) if replaying else _scores(cache)

    def keep(self, fraction: float) -> None:
        """Keeps that fraction of the tokens that were held at the start."""
        positions = held_positions(self._cache)
        scores = [
            None if layer is None else [head[held] for head, held in zip(layer, heads, strict=True)]
            for layer, heads in zip(self._scores, positions, strict=True)
        ]
        of_those_left = min(1.0, fraction * (self._tokens / _count(positions)))
        self._cache.sequences[0].evict(of_those_left, share=self._share, scores=scores)


def held_positions(cache: TightCache) -> Positions:
    (sequence,) = cache.sequences
    return [
        [sequence.read(layer, head)[0] for head in range(heads)]
        for layer, heads in enumerate(_evictable_heads(cache))
    ]


def _scores(cache: TightCache) -> Scores:
    (sequence,) = cache.sequences
    return [
        [sequence.scores(layer, head) for head in range(heads)] or None
        for layer, heads in enumerate(_evictable_heads(cache))
    ]


def _evictable_heads(cache: TightCache) -> list[int]:
    batch = batch_of(cache)
    return [0 if window else n for n, window in zip(batch.kv_heads, batch.windows, strict=True)]


def _count(positions: Positions) -> int:
    # At least 1, for a model whose layers all have windows.
    return max(1, sum(len(head) for layer in positions for head in layer))
