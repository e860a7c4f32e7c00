"""Writes text that came from files or models, so that it cannot drive a terminal."""

import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but tabs and line feeds.


def inert(text: str) -> str:
    """With each control character spelled out, as in "\\x1b"."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def note(message: str) -> None:
    """One line on standard error."""
    print(inert(" ".join(message.splitlines())), file=sys.stderr, flush=True)
