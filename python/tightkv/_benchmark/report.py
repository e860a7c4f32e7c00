"""Tables, JSON and plots of the results."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from rich.table import Column, Table

from tightkv._benchmark.machine import describe_machine
from tightkv._benchmark.timing import Result

_PLOTTED = {"context": "Tokens in the cache", "batch": "Sequences of 2,048 tokens"}


def machine() -> str:
    return describe_machine(torch.get_num_threads())


def table(case: Sequence[Result]) -> Table:
    """Speeds are relative to PyTorch's faster type, or else to the first row."""
    baseline = min((r.ms for r in case if r.contestant.startswith("PyTorch")), default=case[0].ms)
    headings = ("ms", "Quartiles", "Speed", "MB", "GB/s", "Error")
    columns = (Column(heading, justify="right") for heading in headings)
    result = Table(f"{case[0].suite}: {case[0].case}", *columns, box=None)
    for row in case:
        result.add_row(
            row.contestant,
            f"{row.ms:.4g}",
            "{:.3g}-{:.3g}".format(*row.quartiles_ms),
            f"{baseline / row.ms:.2f}x",
            f"{row.bytes / 1e6:.2f}" if row.bytes else "",
            f"{row.bytes / row.ms / 1e6:.1f}" if row.bytes else "",
            "" if row.error is None else f"{row.error:.2%}",
        )
    return result


def save(results: Sequence[Result], folder: Path) -> None:
    rows = [dataclasses.asdict(result) for result in results]
    document = {"machine": machine(), "torch": torch.__version__, "results": rows}
    (folder / "bench.json").write_text(json.dumps(document, indent=1) + "\n")
    for suite, label in _PLOTTED.items():
        if points := [result for result in results if result.suite == suite]:
            _plot(points, label).savefig(folder / f"{suite}.png", dpi=100)


def _plot(results: Sequence[Result], label: str) -> Figure:
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for name in dict.fromkeys(result.contestant for result in results):
        own = [result for result in results if result.contestant == name]
        sizes = [int(result.case) for result in own]
        style = "o-" if name.startswith("tightkv") else ".--"
        (line,) = axes.loglog(sizes, [result.ms for result in own], style, label=name)
        low, high = zip(*(result.quartiles_ms for result in own), strict=True)
        axes.fill_between(sizes, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set(xlabel=label, ylabel="Milliseconds per layer")
    axes.set_title(f"One decode step, 32/8 heads of 128\n{machine()}", fontsize=10)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
    return figure
