"""A batch in one snapshot: that of its first row, with the rest in the extra bytes."""

import os
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import safetensors.torch
import torch

import tightkv
from tightkv import _convert, _core
from tightkv.transformers._batch import Batch
from tightkv.transformers._rows import Rows
from tightkv.transformers._tokens import PADDING, UNKNOWN

_STATE = "state."


def save_batch(
    batch: Batch, path: str | os.PathLike[str], notes: dict[str, torch.Tensor] | None = None
) -> None:
    """`notes` are the caller's own tensors."""
    with batch.calling():
        identity = batch.identity()
        if not identity:
            raise ValueError(
                "the cache's identity is empty, as it is for a model whose weights are not plain "
                "tensors; pass identity= to name the model and its weights"
            )
        first = (batch.rows.sequences or [batch.core.sequence()])[0]
        extra = safetensors.torch.save(
            to_tensors(batch.rows, identity, first_row=1) | (notes or {})
        )
        _core.save(first._native, _convert.path("path", path), extra, identity)


def load_rows(batch: Batch, path: str | os.PathLike[str], stage_of: Callable[[int], int]) -> Rows:
    native, extra = _core.load(batch.core._native, _convert.path("path", path))
    first = tightkv.Sequence(batch.core._native, native)
    try:
        # A sequence that was saved on its own has no token ids.
        alone = {"tokens": torch.full((1, first.length()), UNKNOWN)}
        tensors = safetensors.torch.load(extra) if extra else alone
        rows = from_tensors(batch, tensors, [first])
        _check(batch, rows)
    except (IndexError, KeyError, TypeError, ValueError, safetensors.SafetensorError):
        raise tightkv.SnapshotError(
            f"{path}: the snapshot's layers, token ids and recurrent state do not describe one "
            "batch; pass a file that TightCache.save() wrote, or use tightkv.Cache.load()"
        ) from None
    return rows if "stage" in tensors else replace(rows, stage=stage_of(rows.seen))


def to_tensors(rows: Rows, identity: str, first_row: int = 0) -> dict[str, torch.Tensor]:
    snapshots = {
        f"row.{i}": torch.frombuffer(
            bytearray(_core.to_bytes(row._native, identity)), dtype=torch.uint8
        )
        for i, row in enumerate(rows.sequences)
        if i >= first_row
    }
    return {
        "tokens": torch.tensor(rows.history).contiguous(),
        "offsets": torch.tensor(rows.offsets),
        "stage": torch.tensor(-1 if rows.stage is None else rows.stage),
        **{_STATE + name: tensor.contiguous() for name, tensor in rows.recurrent.items()},
        **snapshots,
    }


def from_tensors(
    batch: Batch, tensors: dict[str, torch.Tensor], first_rows: list[tightkv.Sequence]
) -> Rows:
    history = tensors["tokens"].long().numpy()
    others = range(len(first_rows), len(history))
    sequences = first_rows + [
        batch.core.from_bytes(tensors[f"row.{i}"].numpy().data) for i in others
    ]
    stage = int(tensors.get("stage", 0))
    return Rows(
        sequences[: len(history)],
        history,
        tensors.get("offsets", torch.zeros(len(history))).long().numpy(),
        {x.removeprefix(_STATE): y for x, y in tensors.items() if x.startswith(_STATE)},
        stage=None if stage < 0 else stage,
    )


def _check(batch: Batch, rows: Rows) -> None:
    count, layers = len(rows.sequences), range(len(batch.windows))
    lengths = [[sequence.length(layer) for sequence in rows.sequences] for layer in layers]
    shapes = {name: (tensor.shape, tensor.dtype) for name, tensor in rows.recurrent.items()}
    expected = batch.layout.recurrent_shapes if rows.seen else {}
    if (
        rows.history.ndim != 2
        or rows.offsets.shape != (count,)
        or np.any(lengths != np.count_nonzero(rows.history != PADDING, axis=1))
        or shapes != {name: ((count, *shape), dtype) for name, (shape, dtype) in expected.items()}
    ):
        raise ValueError
