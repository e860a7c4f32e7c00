"""The text of PDF, HTML and DOCX files, and what is said of those that give none."""

import io
import sys

import docx
import pytest
from PIL import Image
from reportlab.lib.pdfencrypt import StandardEncryption
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from tightkv._cli._readers import read_files

LINE = "Zoë paid 5 € at the café."
PAGE = f"""<!DOCTYPE html><html><head><style>p {{ color: red }}</style><script>var x;</script>
</head><body><p>{LINE.replace("é", "&eacute;")}</p><!-- hidden --></body></html>"""


def picture():
    data = io.BytesIO()
    Image.new("L", (8, 8)).save(data, "png")
    return io.BytesIO(data.getvalue())


def pdf(*pages, **options):
    """A page of None is a picture."""
    data = io.BytesIO()
    canvas = Canvas(data, invariant=True, **options)
    for page in pages:
        if page is None:
            canvas.drawImage(ImageReader(picture()), 0, 0)
        else:
            canvas.drawString(72, 720, page)
        canvas.showPage()
    canvas.save()
    return data.getvalue()


def word(fill=lambda document: document.add_paragraph(LINE)):
    document, data = docx.Document(), io.BytesIO()
    fill(document)
    document.save(data)
    return data.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, data):
        (tmp_path / name).write_bytes(data)
        return read_files([str(tmp_path / name)])

    return read


FILES = {"a.PDF": pdf(LINE), "a.docx": word(), "a.html": PAGE.encode(), "a.txt": LINE.encode()}


@pytest.mark.parametrize("name", FILES)
def test_each_kind_gives_the_same_text_from_a_file_or_a_pipe(read, name, monkeypatch):
    assert read(name, FILES[name]) == LINE
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(FILES[name])))
    assert read_files(["-"]) == LINE


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "windows-1252"])
@pytest.mark.parametrize("start", ["", '<?xml version="1.0" encoding="UTF-8"?>\n'])
def test_html_is_read_however_it_was_saved(read, encoding, start):
    assert read("a.htm", (start + PAGE).replace("\n", "\r\n").encode(encoding)) == LINE


def test_an_html_table_keeps_its_rows_without_padding(read):
    rows = [("Name", "Age"), ("Ann of Green Gables", ""), ("", "7")]
    table = "".join(f"<tr><td>{name}</td><td>{age}</td></tr>" for name, age in rows)
    lines = read("a.html", f"<table>{table}</table>".encode()).splitlines()
    assert [line.strip() for line in lines] == ["Name | Age", "Ann of Green Gables |", "| 7"]


def test_markup_in_a_text_file_stays(read):
    assert read("a.txt", PAGE.encode()) == PAGE


def test_a_word_file_gives_its_tables_and_headers_but_no_pictures(read):
    def fill(document):
        document.sections[0].header.paragraphs[0].text = "Secret"
        document.add_picture(picture())
        for cell, text in zip(document.add_table(1, 2).rows[0].cells, "AB", strict=True):
            cell.text = text

    assert read("a.docx", word(fill)).split() == ["Secret", "A", "B"]


def test_a_pdf_that_only_forbids_printing_is_read(read):
    assert read("a.pdf", pdf(LINE, encrypt=StandardEncryption("", "owner", canPrint=0))) == LINE


def test_pages_without_text_are_pointed_out(read, capsys):
    assert read("a.pdf", pdf("One", None, "Three")).split() == ["One", "Three"]
    assert "no text on 1 of 3 pages" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.pdf", pdf(None, None), "scanned; add a text layer"),
        ("a.pdf", pdf(LINE, encrypt="secret"), "encrypted"),
        ("a.pdf", pdf(LINE)[:200], "damaged"),
        ("a.pdf", b"", "empty"),
        ("a.docx", word()[:5000], "damaged"),
        ("a.docx", b"\xd0\xcf\x11\xe0" + bytes(600), "encrypted"),
        ("a.docx", word(lambda document: document.add_picture(picture())), "empty"),
        ("a.html", b"<html><script>show()</script></html>", "empty"),
        ("a.html", b"<!-- nothing -->", "empty"),
        ("a.xlsx", word(), "binary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_without_text_is_refused_with_the_cause(read, name, data, message):
    with pytest.raises(ValueError, match=f"{name} .*{message}"):
        read(name, data)


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(ValueError, match="is a folder; name the files"):
        read_files([str(tmp_path)])


def test_an_endless_file_is_refused():
    with pytest.raises(ValueError, match="larger than 32 MB"):
        read_files(["/dev/zero"])


@pytest.mark.parametrize(
    ("name", "package"),
    [("a.PDF", "pypdfium2"), ("a.docx", "docx2python"), ("a.html", "inscriptis")],
)
def test_a_missing_extra_is_named(tightkv_command, tmp_path, monkeypatch, name, package):
    monkeypatch.setitem(sys.modules, package, None)
    (tmp_path / name).write_bytes(FILES[name])
    actual, _, errors = tightkv_command("ask", tmp_path / name, "Who?", "--max-new-tokens", 1)
    assert actual == 1
    assert errors.splitlines()[0].endswith("run: pip install 'tightkv[documents]'")
