"""Questions that are typed at a terminal, with line editing and history."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tightkv._cli._terminal import note

_INPUT, _OUTPUT = 0, 1


def take_input_from_terminal() -> None:
    """For when standard input has been used up by the document."""
    try:
        terminal = os.open("/dev/tty", os.O_RDWR)
    except OSError:
        raise ValueError(
            "standard input holds the document, and there is no terminal to type at; "
            'give the question as an argument: tightkv ask - "Who wrote this?"'
        ) from None
    os.dup2(terminal, _INPUT)
    os.close(terminal)


def typed_questions() -> Iterator[str]:
    note("Type a question. Ctrl-C stops an answer, and Ctrl-D leaves.")
    while True:
        with _writing_to_terminal():
            with suppress(ModuleNotFoundError):  # Windows has none, and its console edits lines.
                importlib.import_module("readline")  # Which `input` then uses.
            try:
                question = input("> ").strip()
            except KeyboardInterrupt:
                print("  (Ctrl-D leaves)")
                continue
            except EOFError:
                print()
                return
        if question:
            yield question


@contextmanager
def _writing_to_terminal() -> Iterator[None]:
    """`input` prompts and edits on standard output, which may be a file that takes the answers."""
    sys.stdout.flush()
    answers = os.dup(_OUTPUT)
    if not os.isatty(_OUTPUT) and os.isatty(_INPUT):
        terminal = os.open(os.ttyname(_INPUT), os.O_WRONLY)
        os.dup2(terminal, _OUTPUT)
        os.close(terminal)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(answers, _OUTPUT)
        os.close(answers)
