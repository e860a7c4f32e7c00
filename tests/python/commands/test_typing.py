"""`tightkv ask` on a real pseudo-terminal."""

import os
import re
import shlex
import signal
import subprocess
import sys

import pexpect
import pytest

from tightkv._cli._terminal import inert
from tightkv._cli.ask import _make_room
from tightkv.transformers import Context, Conversation
from tiny_models import byte_tokenizer, prose, tiny_model

TEXT = prose(10)
LEFT, UP, BACKSPACE, LINE_START = "\x1b[D", "\x1b[A", "\x7f", "\x01"


@pytest.fixture
def start(model_folder, tmp_path):
    """Runs a shell line in which ASK stands for the command."""
    (tmp_path / "notes.txt").write_text(TEXT)
    children = []

    def start(line):
        ask = shlex.join([sys.executable, "-m", "tightkv", "ask", "--model", str(model_folder)])
        child = pexpect.spawn(
            "sh",
            ["-c", line.replace("ASK", f"exec {ask}")],
            cwd=tmp_path,
            env=os.environ | {"TERM": "xterm", "INPUTRC": os.devnull},
            encoding="utf-8",
            timeout=120,
            # Tests that a shell started in the background would pass on an ignored Ctrl-C.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        children.append(child)
        return child

    yield start
    for child in children:
        child.close(force=True)


def conversation():
    model = tiny_model(attention="sdpa")
    return Conversation(Context(model, byte_tokenizer(), TEXT, format="int4"))


def leave(child):
    child.sendeof()
    child.expect(pexpect.EOF)
    return child.wait()


def test_edited_questions_form_a_conversation_after_a_piped_document(start, tmp_path):
    child = start("cat notes.txt | ASK - --max-new-tokens 8 > answers")
    for keys in [f"hn?{LEFT}{LEFT}e{LINE_START}W", "", f"{UP}{BACKSPACE} else?"]:
        child.expect_exact("> ")
        child.sendline(keys)
    child.expect_exact("else?\r\n")
    child.expect_exact("> ")
    assert leave(child) == 0
    twin = conversation()
    expected = f"{twin.ask('When?', 8)}\n{twin.ask('When else?', 8)}\n"
    assert (tmp_path / "answers").read_bytes().decode() == expected


def test_ctrl_c_stops_only_the_answer_and_answers_stay_text(start):
    child = start("ASK notes.txt --max-new-tokens 1700")
    first, second = (conversation().ask(question, 100)[:50] for question in ["When?", "Why?"])
    assert inert(first) != first
    child.expect_exact("> ")
    child.send("half a quest")
    child.expect_exact("quest")
    child.sendintr()
    child.expect(r"\(Ctrl-D leaves\)\s.*> ")
    child.sendline("When?")
    child.expect_exact(inert(first).replace("\n", "\r\n"))
    child.sendintr()
    child.expect_exact("Stopped.")
    assert not re.search(r"[\x00-\x08\x0e-\x1f]", child.before)
    child.expect_exact("> ")
    child.sendline("Why?")
    child.expect_exact(inert(second).replace("\n", "\r\n"))
    child.sendintr()
    child.expect("Stopped.*> ")
    assert leave(child) == 0


def test_a_piped_document_needs_a_question_where_there_is_no_terminal(model_folder):
    command = [sys.executable, "-m", "tightkv", "ask", "-", "--model", model_folder]
    done = subprocess.run(
        command, input=TEXT, capture_output=True, text=True, start_new_session=True
    )
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "give the question as an argument" in done.stderr


def test_a_full_model_forgets_the_oldest_turns(capsys):
    chat = conversation()
    turns = chat.turns = [(f"Boat {n}?", "x" * 600) for n in range(4)]
    _make_room(chat, "Why?" * 1000, 256)
    assert chat.turns == turns
    _make_room(chat, "Why?", 256)
    assert chat.turns == turns[2:]
    assert "forgotten 2 of 4" in capsys.readouterr().err
