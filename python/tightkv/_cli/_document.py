"""Reads a text file, so that the same text gives the same string however it was saved."""

import codecs
import re
import unicodedata
from pathlib import Path

# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}

# Control characters, but for white space and the bell, backspace and escape of terminal logs.
_BINARY = re.compile(r"[\x00-\x06\x0e-\x1a\x1c-\x1f]")
_LINE_END = re.compile(r"\r*\n|\r")
_DOS_END_OF_FILE = "\x1a"
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"

# Western languages stay below this share of bytes outside ASCII; other scripts are far above it.
_MOST_ACCENTED = 0.3


def read_document(path: Path) -> str:
    """The file's text, with "\\n" for line ends, composed accents and no byte-order mark."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    text = _decode(data, path).replace("\N{BYTE ORDER MARK}", "")
    if not text.strip():
        raise ValueError(f"{path} is empty; give a file with some text")
    return unicodedata.normalize("NFC", _LINE_END.sub("\n", text))


def _decode(data: bytes, path: Path) -> str:
    encoding = _guess_encoding(data)
    text = data.decode(encoding, errors="replace").removesuffix(_DOS_END_OF_FILE)
    if _BINARY.search(text) or text.startswith("%PDF-"):
        raise ValueError(f"{path} is a binary file, not text; export it as plain text")
    remedy = "save it as UTF-8"
    if encoding == "windows-1252" and _outside_ascii(text) > max(8, _MOST_ACCENTED * len(text)):
        raise ValueError(f"{path} is binary, or not in UTF-8, UTF-16 or Windows-1252; {remedy}")
    try:
        data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is binary or damaged: byte {error.start:,} is not {encoding}; {remedy}"
        ) from None
    return text


def _guess_encoding(data: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    # In unmarked UTF-16, each space, digit and Latin letter has a zero byte, on the same side.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) > len(data) / 20 + 4 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    # Windows-1252 is rarely valid UTF-8 by chance, so a file that mostly is, is damaged UTF-8.
    as_utf8 = data.decode("utf-8", errors="replace")
    invalid = as_utf8.count(_REPLACEMENT) - data.count(_REPLACEMENT.encode())
    return "utf-8" if 2 * invalid <= _outside_ascii(as_utf8) else "windows-1252"


def _outside_ascii(text: str) -> int:
    return len(text) - len(text.encode("ascii", errors="ignore"))
