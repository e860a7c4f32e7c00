"""The same text reads the same however it was saved, and anything else is refused."""

import codecs
import gzip
import random
import unicodedata

import pytest

from tightkv._cli._document import read_document

TEXT = "Zoë paid 5 € at the café — “too much”.\n\n\tThe pass code is 71542.\n"


@pytest.fixture
def read(tmp_path):
    def read(data):
        path = tmp_path / "notes.txt"
        path.write_bytes(data)
        return read_document(path)

    return read


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "\r\r\n"], ids=repr)
@pytest.mark.parametrize(
    ("encoding", "mark"),
    [
        ("utf-8", b""),
        ("utf-8", codecs.BOM_UTF8),
        ("utf-16-le", b""),
        ("utf-16-le", codecs.BOM_UTF16_LE),
        ("utf-16-be", b""),
        ("utf-16-be", codecs.BOM_UTF16_BE),
        ("utf-32-le", codecs.BOM_UTF32_LE),
        ("windows-1252", b""),
    ],
)
def test_encodings_marks_and_line_ends_give_the_same_text(read, encoding, mark, line_end):
    assert read(mark + TEXT.replace("\n", line_end).encode(encoding)) == TEXT


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "windows-1252"]
)
@pytest.mark.parametrize(
    "text",
    [
        "a",
        "Hi",
        "é",
        "£5",
        "café",
        "Müller",
        "¿Qué?",
        "½ ± ¾ °",
        "\x1b[31mred\x1b[0m\x07\n",
        "Ça a été très réussi, à côté de l'été. " * 50,
        "plain words " * 3000 + "é" + " and more" * 3000,
        '<meta charset="koi8-r"> Größe',
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_short_and_odd_texts_are_read_in_every_encoding(read, text, encoding):
    assert read(text.encode(encoding)) == text


def test_separate_accents_are_composed(read):
    assert read(unicodedata.normalize("NFD", TEXT).encode()) == TEXT


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be"])
def test_other_scripts_are_read(read, encoding):
    text = "Пароль от хранилища: 71542. 暗証番号です。\n"
    assert read(text.encode(encoding)) == text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b" \r\n\t", "empty"),
        (codecs.BOM_UTF16_LE, "empty"),
        (bytes(100), "binary"),
        (random.Random(0).randbytes(4000), "binary"),
        (gzip.compress(TEXT.encode(), mtime=0), "binary"),
        (b"%PDF-1.4\n1 0 obj\n", "binary"),
        (TEXT.encode() + "é".encode()[:1], "damaged"),
        ("Café au lait, café noir".encode() + "é".encode()[:1], "damaged"),
        ("Пароль от хранилища".encode()[:-1], "damaged"),
        ("暗証番号です。今日は晴れです".encode("shift-jis"), "save it as UTF-8"),
        (TEXT.encode("utf-16")[:-1], "damaged"),
        ("Пароль от хранилища".encode("windows-1251"), "save it as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_text_is_refused(read, data, message):
    with pytest.raises(ValueError, match=rf"notes\.txt .*{message}"):
        read(data)
