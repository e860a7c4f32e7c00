"""Feeds many tokens in one pass of the model, while attention takes them as decoding would.

A working set applies only to a token that comes alone. Giving the model its tokens one by one would
measure the same, but read all its weights for each.
"""

from collections.abc import Sequence
from typing import Any

import torch

import tightkv
from tightkv.transformers import TightCache
from tightkv.transformers._batch import batch_of


def stepping(cache: TightCache, together: int = 1) -> TightCache:
    """A fork. The first `together` tokens of a pass arrive at once, as a question's do."""
    fork = cache.fork()
    batch = batch_of(fork)
    if batch.options.get("working_set") is not None:
        batch.core = _SteppingCore(batch.core, together)
    return fork


class _SteppingCore(tightkv.Cache):
    def __init__(self, core: tightkv.Cache, together: int) -> None:
        self._native, self._together = core._native, together

    def attend(  # type: ignore[override]
        self,
        layer: int,
        seqs: Sequence[tightkv.Sequence],
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        lengths: Sequence[int],
        **options: Any,
    ) -> torch.Tensor:
        outputs, first = [], 0
        for sequence, length in zip(seqs, lengths, strict=True):
            start = first
            for stop in range(first + min(self._together, length), first + length + 1):
                call = q[start:stop], k[start:stop], v[start:stop]
                outputs.append(sequence.attend(layer, *call, **options))
                start = stop
            first += length
        return torch.cat(outputs)
