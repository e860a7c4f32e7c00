"""A batch in one snapshot: that of its first row, with the rest in the extra bytes."""

import os

import numpy as np
import safetensors.numpy

import tightkv
from tightkv import _convert, _core
from tightkv.transformers._batch import Batch
from tightkv.transformers._tokens import EMBEDDING, PADDING


def save_batch(batch: Batch, path: str | os.PathLike[str]) -> None:
    batch.settle()
    first, *others = batch.sequences or [batch.cache.sequence()]
    extra = {f"row.{i}": np.frombuffer(row.to_bytes(), np.uint8) for i, row in enumerate(others, 1)}
    extra_bytes = safetensors.numpy.save({"tokens": np.ascontiguousarray(batch.history), **extra})
    _core.save(first._native, _convert.path("path", path), extra_bytes)


def load_batch(batch: Batch, path: str | os.PathLike[str]) -> None:
    native, extra_bytes = _core.load(batch.cache._native, _convert.path("path", path))
    sequences = [tightkv.Sequence(batch.cache._native, native)]
    # A sequence that was saved on its own has no token ids.
    history = np.broadcast_to(np.int32(EMBEDDING), (1, sequences[0].length()))
    try:
        if extra_bytes:
            extra = safetensors.numpy.load(extra_bytes)
            history = extra["tokens"]
            sequences += [
                batch.cache.from_bytes(extra[f"row.{i}"].data) for i in range(1, len(history))
            ]
        lengths = np.count_nonzero(history != PADDING, axis=1)
    except (KeyError, TypeError, np.exceptions.AxisError, safetensors.SafetensorError):
        raise _foreign(path) from None
    sequences = sequences[: len(history)]
    layers = range(len(batch.windows))
    for sequence, length in zip(sequences, lengths, strict=True):
        if history.ndim != 2 or any(sequence.length(layer) != length for layer in layers):
            raise _foreign(path)
    batch.replace(sequences, history.astype(np.int32))


def _foreign(path: str | os.PathLike[str]) -> tightkv.SnapshotError:
    return tightkv.SnapshotError(
        f"{path}: the snapshot's layers and token ids do not describe one batch; "
        "pass a file that TightCache.save() wrote, or use tightkv.Cache.load()"
    )
