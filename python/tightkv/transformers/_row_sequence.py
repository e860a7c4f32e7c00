"""A row that its owner may thin or save alone."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tightkv
from tightkv import _convert, _core
from tightkv.transformers._batch import Batch
from tightkv.transformers._scoring import complete_scores
from tightkv.transformers._tokens import Tokens


class RowSequence(tightkv.Sequence):
    """It finds out its scores, and the model's identity, only when they are needed."""

    __slots__ = ("_batch", "_history")

    def __init__(self, sequence: tightkv.Sequence, batch: Batch, history: Tokens) -> None:
        super().__init__(sequence._cache, sequence._native)
        self._batch, self._history = batch, history

    def fork(self) -> "RowSequence":
        return RowSequence(super().fork(), self._batch, self._history)

    def evict(self, keep: float, *, share: str | None = None, scores: Any = None) -> None:
        if scores is None and keep != 1:
            tightkv.Sequence(self._cache, self._cache.sequence()).evict(
                keep, share=share
            )  # Checks them.
            complete_scores(self._batch, self, self._history)
        super().evict(keep, share=share, scores=scores)

    def scores(self, layer: int, head: int) -> NDArray[np.float32]:
        complete_scores(self._batch, self, self._history)
        return super().scores(layer, head)

    def save(self, path: str | os.PathLike[str]) -> None:
        _core.save(self._native, _convert.path("path", path), b"", self._batch.identity())

    def to_bytes(self) -> bytes:
        return _core.to_bytes(self._native, self._batch.identity())
