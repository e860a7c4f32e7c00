"""How every measurement is shown and saved."""

import io
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from tightkv._measure.timing import Result

_UNLIMITED = 10_000  # Columns.


def plain_console(width: int | None = None) -> Console:
    """Prints text as it is, since a model's name or answer may look like markup."""
    return Console(highlight=False, markup=False, emoji=False, width=width)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> Table:
    """The first `labels` columns hold words, and the others numbers. It prints as Markdown."""
    numbers = (Column(heading, justify="right") for heading in headings[labels:])
    result = Table(*headings[:labels], *numbers, box=box.MARKDOWN)
    for row in rows:
        result.add_row(*row)
    return result


def times_table(case: Sequence[Result], peer: str = "PyTorch") -> Table:
    """Speeds are relative to the fastest row whose name starts with `peer`, or else the first."""
    baseline = min((r.ms for r in case if r.contestant.startswith(peer)), default=case[0].ms)
    title = f"{case[0].suite}: {case[0].case}"
    rows = (
        [
            result.contestant,
            number(result.ms, digits=4),
            "-".join(map(number, result.quartiles_ms)),
            f"{baseline / result.ms:.2f}x",
            f"{result.bytes / 1e6:.2f}" if result.bytes else "",
            f"{result.bytes / result.ms / 1e6:.1f}" if result.bytes else "",
            "" if result.error is None else f"{result.error:.2%}",
        ]
        for result in case
    )
    return table([title, "ms", "Quartiles", "Speed", "MB", "GB/s", "Error"], rows)


def number(value: float, digits: int = 3) -> str:
    """So many significant digits, or all those before the point."""
    return f"{value:,.0f}" if value >= 10 ** (digits - 1) else f"{value:.{digits}g}"


def markdown(table: Table) -> str:
    """With no line wrapped, and no colour."""
    text = io.StringIO()
    Console(file=text, width=_UNLIMITED, markup=False, emoji=False, color_system=None).print(table)
    return text.getvalue().strip()


def write_json(path: Path, document: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
