"""How every measurement is shown and saved."""

import io
import json
import sys
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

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


def number(value: float, digits: int = 3) -> str:
    """So many significant digits, or all those before the point."""
    return f"{value:,.0f}" if value >= 10 ** (digits - 1) else f"{value:.{digits}g}"


def markdown(table: Table) -> str:
    """With no line wrapped, and no colour."""
    text = io.StringIO()
    Console(file=text, width=_UNLIMITED, markup=False, emoji=False, color_system=None).print(table)
    return text.getvalue().strip()


def optional_plots(package: str) -> Any:
    """The package's module `plots`, or None without the extra of that name."""
    if find_spec("matplotlib") is None:
        print("For plots too, run: pip install 'tightkv[plots]'", file=sys.stderr)
        return None
    return import_module(f"tightkv._measure.{package}.plots")


def write_json(path: Path, document: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=1) + "\n", encoding="utf-8")
