"""Whole stores, in folders or in Redis, whichever models and hosts their entries are from."""

import itertools
import json
import operator
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tightkv import _core, _plugin
from tightkv._prefix_store import place_of

_ENTRY_FILE = re.compile(r"([0-9a-f]{32})\.tkv")
_TIMEOUT = 60.0
_LENGTH_BYTES = 8  # Of an entry's header.
_USUAL_HEADER_BYTES = 4096
_LONGEST_HEADER_BYTES = 4 << 20
_NAME_BYTES = 16
_STEP_KINDS = ("0", "1")  # See docs/snapshot-format.md.
_IDENTITY_SHOWN = 24


@dataclass(frozen=True)
class Listed:
    key: str
    bytes: int
    used: float | None
    """As a timestamp. Redis keeps only their order."""


class Store:
    def __init__(self, location: str, *, to_write: bool = False) -> None:
        if not location:
            raise ValueError("the location is empty; name a folder, or a URL such as redis://host")
        folder, self._redis = place_of(location, _TIMEOUT)
        self._folder = Path(folder or "")
        if folder is not None and to_write:
            _plugin.check("store", folder, "the target")
        elif folder is not None and not self._folder.is_dir():
            raise ValueError(f"{location!r} is not a folder; name the one that holds the store")
        self._backend = self._redis or _core.Directory(str(self._folder))

    def entries(self) -> list[Listed]:
        """The least recently used first, if that is known."""
        if self._redis:
            return [Listed(key, size, None) for key, size in self._redis.sizes().items()]
        found = []
        for file in os.scandir(self._folder):
            try:
                if (match := _ENTRY_FILE.fullmatch(file.name)) and file.is_file(
                    follow_symlinks=False
                ):
                    found.append(Listed(match[1], file.stat().st_size, file.stat().st_mtime))
            except FileNotFoundError:
                continue  # A running host has dropped it.
        return sorted(found, key=lambda entry: entry.used or 0)

    def subject_of(self, key: str) -> str:
        """The model and the format that an entry is for."""
        start = self._start_of(key, _USUAL_HEADER_BYTES)
        if _USUAL_HEADER_BYTES < (size := _header_end(start)) < _LONGEST_HEADER_BYTES:
            start = self._start_of(key, size)
        try:
            metadata = _header_of(start)["__metadata__"]
            if "about" in metadata:
                return str(metadata["about"]) or "Records of llama.cpp's files and slots"
            settings = json.loads(metadata["settings"])
            formats = dict.fromkeys(np.ravel(settings["format"]).tolist())
            return f"{settings['identity'][:_IDENTITY_SHOWN]}, {'/'.join(formats)}"
        except (ValueError, LookupError, TypeError):
            return "Damaged"

    def clear(self) -> None:
        """Drops every entry that is not pinned."""
        self._backend.trim(0)

    def read(self, key: str) -> bytes | None:
        return self._backend.read([key])[0]

    def add(self, key: str, entry: bytes) -> bool:
        """Returns whether the store lacked it."""
        kind, names = _names_in(entry)
        if kind not in _STEP_KINDS:
            if _is_entry(self.read(key)):
                return False
            self._backend.write([key], [entry])
            return True
        # Most prompts start alike, so here the key may belong to another. See named/folder.h.
        shared = 0
        while shared < len(names):
            name = np.frombuffer(names[shared] + bytes([int(kind)]), np.uint8)
            key = _core.digest(name).hex()
            others = _names_in(self.read(key) or b"")[1]
            common = shared_start(names, others)
            if common <= shared or common == len(others) < len(names):
                self._backend.write([key], [entry])
                return True
            shared = common
        return False

    def _start_of(self, key: str, count: int) -> bytes:
        if self._redis:
            return self._redis.start_of(key, count)
        try:
            with (self._folder / f"{key}.tkv").open("rb") as file:
                return file.read(count)
        except FileNotFoundError:
            return b""


def copy(source: Store, target: Store) -> tuple[int, int]:
    """Returns how many entries and bytes the target has gained. Damaged ones are left out."""
    entries = size = 0
    for listed in source.entries():
        entry = source.read(listed.key)
        if entry is not None and _is_entry(entry) and target.add(listed.key, entry):
            entries, size = entries + 1, size + len(entry)
    return entries, size


def shared_start(first: Sequence[object], second: Sequence[object]) -> int:
    """How many items the two have in common at their starts."""
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def _header_end(entry: bytes) -> int:
    return _LENGTH_BYTES + int.from_bytes(entry[:_LENGTH_BYTES], "little")


def _header_of(entry: bytes) -> Any:
    return json.loads(entry[_LENGTH_BYTES : _header_end(entry)])


def _is_entry(entry: bytes | None) -> bool:
    """Its readers verify the rest."""
    try:
        header = _header_of(entry or b"")
        return bool(
            _header_end(entry or b"") + header["checksums"]["data_offsets"][1] == len(entry or b"")
        )
    except (ValueError, LookupError, TypeError):
        return False


def _names_in(entry: bytes) -> tuple[str | None, list[bytes]]:
    """The kind of an entry of llama.cpp's, and the names of its tokens."""
    try:
        header = _header_of(entry)
        start, stop = (_header_end(entry) + offset for offset in header["names"]["data_offsets"])
        names = range(start, min(stop, len(entry)), _NAME_BYTES)
        return header["__metadata__"]["kind"], [entry[at : at + _NAME_BYTES] for at in names]
    except (ValueError, LookupError, TypeError):
        return None, []
