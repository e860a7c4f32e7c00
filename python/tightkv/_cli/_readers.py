"""The text of the files that `tightkv ask` takes: plain text, PDF, HTML and DOCX."""

import io
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from tightkv._cli._document import clean_text, plain_text
from tightkv._cli._files_and_questions import STANDARD_INPUT
from tightkv._cli._terminal import note

# Takes a file's bytes and its name.
_Reader = Callable[[bytes, str], str]

# Several million tokens, which no model reads on a CPU. Other files may be mostly pictures.
_MOST_TEXT_MB, _MOST_MB = 32, 512
_FIRST_BYTES = 1024

_HTML_START = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)", re.IGNORECASE)
_HTML_CELL_PADDING = re.compile(r"(?<! ) {2,}(?=\||$)", re.MULTILINE)
_DOCX_PICTURE = re.compile(r"----media/[^\n]*?----")
_PDF_LINE_END_HYPHEN = re.compile("[\x02\ufffe]")


def read_files(paths: Sequence[str]) -> str:
    """One text, in which each file has its name above it if there are several."""
    texts = {_name(path): _read_file(path) for path in paths}
    if len(texts) == 1:
        return texts.popitem()[1]
    # A file's name need not be valid text.
    joined = "\n\n".join(f"File: {name}\n\n{text}" for name, text in texts.items())
    return joined.encode(errors="replace").decode()


def _name(path: str) -> str:
    return "standard input" if path == STANDARD_INPUT else path


def _read_file(path: str) -> str:
    name = _name(path)
    if os.path.isdir(path):
        raise ValueError(
            f"{name} is a folder; name the files in it, as in {os.path.join(path, '*.txt')}, "
            "or end a question with a question mark"
        )
    if path == STANDARD_INPUT and sys.stdin.isatty():
        note("Paste the document, and press Ctrl-D on a new line.")
    try:
        with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else open(path, "rb") as file:
            data = file.read(_FIRST_BYTES)
            reader = _reader(os.path.splitext(path)[1].lower(), data)
            most_mb = _MOST_MB if reader in (_pdf, _docx) else _MOST_TEXT_MB
            if len(data) == _FIRST_BYTES:  # After its end, a terminal would wait for more.
                data += file.read(most_mb * 10**6)
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > most_mb * 10**6:
        raise ValueError(f"{name} is larger than {most_mb} MB, the most that is read; give a part")
    return reader(data, name).strip()


def _reader(suffix: str, start: bytes) -> _Reader:
    """By the file's name, or by its first bytes where a name says nothing, as a pipe's does."""
    if not start:
        return plain_text
    if suffix == ".pdf" or start.startswith(b"%PDF-"):
        return _pdf
    if suffix == ".docx" or (not suffix and start.startswith(b"PK\x03\x04")):
        return _docx
    if suffix in (".htm", ".html", ".xhtml") or (not suffix and _HTML_START.match(start)):
        return _html
    return plain_text


def _pdf(data: bytes, name: str) -> str:
    import pypdfium2

    try:
        with pypdfium2.PdfDocument(data) as pdf:
            pages = [page.get_textpage().get_text_range() for page in pdf]
    except pypdfium2.PdfiumError as error:
        if error.err_code in (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY):
            raise ValueError(f"{name} is encrypted; save a copy without the password") from None
        raise ValueError(f"{name} is damaged, or not a PDF; save or download it again") from None
    blank = sum(not page.strip() for page in pages)
    remedy = "add a text layer with an OCR program such as ocrmypdf"
    if blank == len(pages):
        raise ValueError(f"{name} has no text, so it is probably scanned; {remedy}")
    if blank:
        note(f"Warning: {name} has no text on {blank} of {len(pages)} pages; if scanned, {remedy}.")
    return clean_text(_PDF_LINE_END_HYPHEN.sub("", "\n\n".join(pages)), name)


def _docx(data: bytes, name: str) -> str:
    from docx2python import docx2python

    try:
        with docx2python(io.BytesIO(data), duplicate_merged_cells=False) as document:
            text = document.text
    except Exception:  # The archive, its XML and Word's parts each have errors of their own.
        raise ValueError(
            f"{name} is damaged, encrypted, or not a DOCX file; "
            "save it again as a Word document without a password"
        ) from None
    return clean_text(_DOCX_PICTURE.sub("", text), name)


def _html(data: bytes, name: str) -> str:
    from inscriptis import get_text
    from inscriptis.model.config import ParserConfig

    text = get_text(plain_text(data, name), ParserConfig(table_cell_separator=" | "))
    return clean_text(_HTML_CELL_PADDING.sub(" ", text), name)
