"""Reads a text file, so that the same text gives the same string however it was saved."""

import math
import re
import unicodedata
from pathlib import Path

import charset_normalizer

# Any even number of bytes is UTF-16 for something, so without a mark it takes a zero byte.
_WITH_ZERO_BYTES = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_WITHOUT_ZERO_BYTES = ["utf_8", "utf_16", "cp1252"]

# A PDF, or control characters but for white space and the bell, backspace and escape of logs.
_BINARY = re.compile(r"\A%PDF-|[\x00-\x06\x0e-\x1a\x1c-\x1f]")
# Damaged UTF-8, and other scripts' code pages, which would show as runs of accented letters.
_NOT_WESTERN = re.compile(rb"[\xc2\xc3][\x80-\xbf]|\xe2\x80|(?:[\xc0-\xff][\x80-\xbf]*){6}")
_LINE_END = re.compile(r"\r*\n|\r")
_DOS_END_OF_FILE = "\x1a"


def read_document(path: Path) -> str:
    """The file's text, with "\\n" for line ends, composed accents and no byte-order mark."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    return plain_text(data, str(path))


def plain_text(data: bytes, name: str) -> str:
    text = _decode(data, name).replace("\N{BYTE ORDER MARK}", "").removesuffix(_DOS_END_OF_FILE)
    if _BINARY.search(text):
        raise ValueError(f"{name} is a binary file, not text; export it as plain text")
    return clean_text(text, name)


def clean_text(text: str, name: str) -> str:
    if not text.strip():
        raise ValueError(f"{name} is empty; give a file with some text")
    return unicodedata.normalize("NFC", _LINE_END.sub("\n", text))


def _decode(data: bytes, name: str) -> str:
    # The library's own score takes "Müller" for Chinese, and French for noise, so it has no say.
    # A wrong reading is longer than the right one, once both are written as UTF-8.
    readings = charset_normalizer.from_bytes(
        data,
        cp_isolation=_WITH_ZERO_BYTES if 0 in data else _WITHOUT_ZERO_BYTES,
        threshold=math.inf,
        preemptive_behaviour=False,
    )
    best = min(readings, key=lambda reading: len(reading.output()), default=None)
    if best is None or (best.encoding == "cp1252" and _NOT_WESTERN.search(data)):
        raise ValueError(
            f"{name} is binary, damaged, or not in UTF-8, UTF-16 or Windows-1252; save it as UTF-8"
        )
    return str(best)
