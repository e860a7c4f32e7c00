"""Writes text that came from files or models, so that it cannot drive a terminal."""

import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # All but tabs and line feeds.


def inert(text: str) -> str:
    """With each control character spelled out, as in "\\x1b"."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def print_table(rows: list[tuple[str, ...]], *, text_columns: tuple[int, ...]) -> None:
    """The other columns hold numbers."""
    cells = [[inert(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        aligned = (
            cell.ljust(widths[i]) if i in text_columns else cell.rjust(widths[i])
            for i, cell in enumerate(row)
        )
        print("  ".join(aligned))


def note(message: str) -> None:
    """One line on standard error."""
    print(inert(" ".join(message.splitlines())), file=sys.stderr, flush=True)
