"""`tightkv ask`, and what all commands share."""

import io
import subprocess
import sys

import pytest
import torch

from tightkv._cli import main
from tightkv._cli._model import load_weights
from tightkv.transformers import Context
from tiny_models import byte_tokenizer, prose, tiny_model

SHORT = ["--max-new-tokens", 8]


def answer(text, question):
    context = Context(tiny_model(attention="sdpa"), byte_tokenizer(), text, format="int4")
    return context.ask(question, 8) + "\n"


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ([], {}),
        (["--keep", 0.5, "--system", "Be brief."], {"keep": 0.5, "system": "Be brief."}),
        (["--policy", "kvzip"], {"keep": 0.25, "policy": "kvzip"}),
    ],
    ids=["nothing is evicted", "keep and system", "a policy asks for eviction"],
)
def test_each_question_is_answered_as_a_context_would(
    tightkv_command, document, arguments, options
):
    questions = ["When?", "Which boat?"]
    status, output, errors = tightkv_command("ask", document, *questions, *SHORT, *arguments)
    model = tiny_model(attention="sdpa")
    context = Context(model, byte_tokenizer(), prose(60), format="int4", **options)
    assert (status, output) == (0, f"{context.ask('When?', 8)}\n{context.ask('Which boat?', 8)}\n")
    assert errors.startswith(f"Read {context.cache.get_seq_length():,} tokens")


def test_piped_questions_are_answered_like_given_ones(tightkv_command, document, monkeypatch):
    given = tightkv_command("ask", document, "When?", "Which boat?", *SHORT)
    monkeypatch.setattr("sys.stdin", io.StringIO("When?\n\nWhich boat?\r\n"))
    assert tightkv_command("ask", document, *SHORT) == given


def test_questions_may_follow_the_options(tightkv_command, document):
    expected = tightkv_command("ask", document, "When?", *SHORT)
    assert tightkv_command("ask", document, *SHORT, "When?") == expected


def test_a_short_text_is_kept_whole_and_the_user_is_told(tightkv_command, document):
    document.write_text(prose(10))
    _, output, errors = tightkv_command("ask", document, "When?", *SHORT, "--keep", 0.25)
    assert output == answer(prose(10), "When?")
    assert "Kept 100% of them" in errors


def test_a_dash_is_standard_input(tightkv_command, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(prose(50).encode("utf-16"))))
    assert tightkv_command("ask", "-", "When?", *SHORT)[:2] == (0, answer(prose(50), "When?"))


def test_several_files_are_one_text_wherever_they_stand(tightkv_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("Ann rows.")
    (tmp_path / "my notes").write_text("Bob sails.")
    status, output, errors = tightkv_command("ask", "a.txt", "Who?", *SHORT, "my notes")
    text = "File: a.txt\n\nAnn rows.\n\nFile: my notes\n\nBob sails."
    assert (status, output) == (0, answer(text, "Who?"))
    assert "of 2 files" in errors


def test_a_text_that_is_too_long_is_refused_without_the_weights(tightkv_command, tmp_path):
    tiny_model().config.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "big.txt").write_text("word " * 2_000_000)
    status, _, errors = tightkv_command("ask", tmp_path / "big.txt", "When?", "--model", tmp_path)
    assert (status, errors.count("\n")) == (1, 1)
    assert "about 10,000,000 tokens, but the model reads at most 2,048" in errors


def test_an_answer_that_is_cut_says_so(tightkv_command, document, tmp_path):
    tiny_model(eos_token_id=259).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    errors = tightkv_command("ask", document, "When?", *SHORT, "--model", tmp_path)[2]
    assert errors.endswith("cut at 8 tokens; --max-new-tokens allows more.\n")


@pytest.mark.parametrize(
    ("saved", "native", "expected"),
    [
        (torch.bfloat16, True, torch.bfloat16),
        (torch.bfloat16, False, torch.float32),
        (torch.float32, True, torch.float32),
    ],
)
def test_weights_take_the_fastest_type_that_rounds_none(
    tmp_path, monkeypatch, saved, native, expected
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    tiny_model(dtype=saved).save_pretrained(tmp_path)
    assert load_weights(str(tmp_path), "auto").dtype == expected


def test_a_files_name_cannot_drive_the_terminal(tightkv_command):
    errors = tightkv_command("ask", "a\x1b[2J\x9b.txt", "When?")[2]
    assert r"cannot read a\x1b[2J\x9b.txt" in errors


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


def test_the_default_model_says_when_an_answer_is_missing(tmp_path, capsys):
    (path := tmp_path / "note").write_text("The pass code is 71542. The mill is closed on Sunday.")
    questions = "How deep is the harbour?", "What is the pass code?"
    assert main(["ask", str(path), *questions, "--max-new-tokens", "16"]) == 0
    missing, found = capsys.readouterr().out.strip().split("\n", 1)
    assert missing == "The document does not say."
    assert "71542" in found
