"""A saved Context: its cache's snapshot, and in the extra bytes what token ids do not say."""

import json
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch

import tightkv
from tightkv import _convert, _core
from tightkv.transformers._cache import TightCache

_EXTRA, _NOTES = "extra", "context"


class Notes(NamedTuple):
    """Both are None for a file from `TightCache.save`, or from release 0.1.0."""

    opening: str | None = None
    system: str | None = None


def save_context(cache: TightCache, notes: Notes, path: str | os.PathLike[str]) -> None:
    target = _convert.path("path", path)
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "cache")
        cache.save(draft)
        extra = _extra(draft)
    extra[_NOTES] = torch.frombuffer(
        bytearray(json.dumps(notes._asdict()), "ascii"), dtype=torch.uint8
    )
    _core.save(cache.sequences[0]._native, target, safetensors.torch.save(extra))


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
