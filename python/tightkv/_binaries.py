"""Looks for a text in a program or a library, without reading all of it into memory."""

import mmap
from pathlib import Path


def contains(binary: Path, text: bytes) -> bool:
    with binary.open("rb") as file:
        if not file.read(1):  # An empty file cannot be mapped.
            return False
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as contents:
            return contents.find(text) >= 0
