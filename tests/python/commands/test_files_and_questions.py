"""Which arguments of `tightkv ask` are files, and which are questions."""

import pytest

from tightkv._cli._files_and_questions import files_and_questions


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "docs").mkdir()
    for name in ["a.txt", "README", "Annual report for the year.pdf", "setup.py", "What?"]:
        (tmp_path / name).touch()


def test_whatever_exists_is_a_file_and_is_read_once():
    others = ["Why?", "README", "-", "What?", "a.txt", "-", "Summarize"]
    expected = ["a.txt", "README", "-", "What?"], ["Why?", "Summarize"]
    assert files_and_questions("a.txt", others) == expected


@pytest.mark.parametrize(
    "question", ["b.txt?", "Summarize it.", "TCP/IP", "Explain section 3.2", "Why? " * 2000]
)
def test_a_question_passes_without_a_word(question, capsys):
    assert files_and_questions("a.txt", [question]) == (["a.txt"], [question])
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "question",
    ["Sum up Annual report for the year.pdf", "Node.js", "Board minutes.docx", "READMEE"],
)
def test_what_could_be_either_is_asked_with_a_note(question, capsys):
    assert files_and_questions("a.txt", [question]) == (["a.txt"], [question])
    assert "taken for a question" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("minutes.txt", "check the name"),
        ("*.PDF", "check the name"),
        ("docs/missing", "check the name"),
        ("docs/my notes.txt", "check the name"),
        ("../nowhere/else", "check the name"),
        ("setpu.py", "did you mean setup.py"),
        ("Anual report for the year.pdf", "did you mean Annual report"),
    ],
)
def test_a_mistyped_name_is_refused(name, message):
    with pytest.raises(ValueError, match=f"No such file.*{message}.*question mark"):
        files_and_questions("a.txt", [name, "Why?"])


def test_a_question_in_the_files_place_says_what_to_do():
    with pytest.raises(ValueError, match="name a file first, or - for standard input"):
        files_and_questions("Who wrote this?", [])


def test_an_empty_question_is_refused():
    with pytest.raises(ValueError, match="question is empty"):
        files_and_questions("a.txt", [" "])
