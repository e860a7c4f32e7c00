"""A saved Context: its cache's snapshot, and in the extra bytes what token ids do not say."""

import json
import os
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch

import tightkv
from tightkv.transformers._batch import batch_of
from tightkv.transformers._cache import TightCache
from tightkv.transformers._saving import save_batch

_EXTRA, _NOTES = "extra", "context"


class Notes(NamedTuple):
    """Both are None for a file from `TightCache.save`, or of version 1."""

    opening: str | None = None
    system: str | None = None


def save_context(cache: TightCache, notes: Notes, path: str | os.PathLike[str]) -> None:
    text = bytearray(json.dumps(notes._asdict()), "ascii")
    save_batch(batch_of(cache), path, {_NOTES: torch.frombuffer(text, dtype=torch.uint8)})


def saved_notes(path: str | os.PathLike[str]) -> Notes:
    """Of a snapshot that has been loaded, and so verified."""
    saved = _extra(Path(path)).get(_NOTES)
    try:
        fields = {} if saved is None else json.loads(saved.numpy().tobytes())
        notes = Notes(*map(fields.get, Notes._fields))
    except (AttributeError, ValueError):
        notes = None
    if notes is None or not all(isinstance(note, str | None) for note in notes):
        raise tightkv.SnapshotError(
            f"{path}: the context's text is damaged; pass a file that Context.save() wrote"
        )
    return notes


def _extra(path: Path) -> dict[str, torch.Tensor]:
    with safetensors.safe_open(path, "numpy") as snapshot:
        names = snapshot.keys()
        extra = snapshot.get_tensor(_EXTRA).tobytes() if _EXTRA in names else b""
    return safetensors.torch.load(extra) if extra else {}
