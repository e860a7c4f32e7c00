"""`tightkv ask`, and what all commands share."""

import io
import subprocess
import sys

import pytest

from tightkv.transformers import Context
from tiny_models import byte_tokenizer, prose, tiny_model

SHORT = ["--max-new-tokens", 8]


def test_each_question_is_answered_as_a_context_would(tightkv_command, document):
    status, output, errors = tightkv_command("ask", document, "When?", "Which boat?", *SHORT)
    model = tiny_model(attention="sdpa")
    context = Context(model, byte_tokenizer(), prose(60), format="int4", keep=0.25)
    assert (status, output) == (0, f"{context.ask('When?', 8)}\n{context.ask('Which boat?', 8)}\n")
    assert errors.startswith(f"Read {len(prose(60)) + 1:,} tokens")


def test_typed_questions_are_answered_like_given_ones(tightkv_command, document, monkeypatch):
    given = tightkv_command("ask", document, "When?", "Which boat?", *SHORT)
    monkeypatch.setattr("sys.stdin", io.StringIO("When?\n\nWhich boat?\r\n"))
    assert tightkv_command("ask", document, *SHORT) == given


def test_questions_may_follow_the_options(tightkv_command, document):
    expected = tightkv_command("ask", document, "When?", *SHORT)
    assert tightkv_command("ask", document, *SHORT, "When?") == expected


def test_a_windows_file_gives_the_same_answer(tightkv_command, document):
    text = "Café notes\n" + prose(20) + "\n"
    document.write_bytes(text.encode())
    expected = tightkv_command("ask", document, "When?", *SHORT)
    document.write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert tightkv_command("ask", document, "When?", *SHORT) == expected


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (None, [], "No such file"),
        (b"", [], "is empty"),
        (b"\x7fELF\x02\x01\x01\x00", [], "is a binary file"),
        (b"word " * 1000, [], "the model reads at most 2,048"),
        (b"word", ["--policy", "best"], "best"),
        (b"word", ["--model", "./nowhere"], "./nowhere is not a folder"),
    ],
    ids=["missing", "empty", "binary", "too long", "policy", "model"],
)
def test_bad_input_gets_one_line(tightkv_command, tmp_path, content, arguments, message):
    path = tmp_path / "notes.txt"
    if content is not None:
        path.write_bytes(content)
    status, output, errors = tightkv_command("ask", path, "When?", *arguments)
    assert (status, output, errors.count("\n")) == (1, "", 1)
    assert message in errors


def test_a_folder_without_a_tokenizer_gets_one_line(tightkv_command, document, tmp_path):
    tiny_model().save_pretrained(tmp_path / "bare")
    status, _, errors = tightkv_command("ask", document, "When?", "--model", tmp_path / "bare")
    assert (status, errors.count("\n")) == (1, 1)
    assert "tokenizer" in errors


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--help"], 0, "quantized KV cache"),
        (["ask", __file__], 1, "is not installed; run: pip install 'tightkv[transformers]'\n"),
    ],
)
def test_without_the_extra_help_works_and_commands_say_what_to_install(arguments, status, message):
    program = (
        "import runpy, sys;"
        "sys.modules.update(dict.fromkeys(['torch', 'transformers', 'rich', 'matplotlib']));"
        "runpy.run_module('tightkv', run_name='__main__')"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )
    assert done.returncode == status
    assert message in done.stdout + done.stderr


@pytest.mark.parametrize("variable", [None, "", "relative"])
def test_documents_are_kept_in_the_home_folder_by_default(
    tightkv_command, document, tmp_path, monkeypatch, variable
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME")
    if variable is not None:
        monkeypatch.setenv("XDG_CACHE_HOME", variable)
    assert tightkv_command("ask", document, "When?", *SHORT)[0] == 0
    assert any((tmp_path / ".cache/tightkv").glob("*.tkv"))
