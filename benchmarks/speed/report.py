"""Shows the results as tables, and saves them as JSON and plots."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from rich.table import Table

from tightkv._measure.machine import describe_machine
from tightkv._measure.output import number, table, write_json
from tightkv._measure.plots import DPI, plot_contestant
from tightkv._measure.timing import Result

_PLOTTED = {"context": "Tokens in the cache", "batch": "Sequences of 2,048 tokens"}


def machine() -> str:
    return describe_machine(torch.get_num_threads())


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


def save(results: Sequence[Result], folder: Path) -> None:
    rows = [dataclasses.asdict(result) for result in results]
    write_json(
        folder / "bench.json", {"machine": machine(), "torch": torch.__version__, "results": rows}
    )
    for suite, label in _PLOTTED.items():
        if points := [result for result in results if result.suite == suite]:
            _plot(points, label).savefig(folder / f"{suite}.png", dpi=DPI)


def _plot(results: Sequence[Result], label: str) -> Figure:
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log")
    for name in dict.fromkeys(result.contestant for result in results):
        own = [result for result in results if result.contestant == name]
        sizes = [int(result.case) for result in own]
        plot_contestant(axes, name, sizes, [r.ms for r in own], [r.quartiles_ms for r in own])
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set(xlabel=label, ylabel="Milliseconds per layer")
    axes.set_title(f"One decode step, 32/8 heads of 128\n{machine()}", fontsize=10)
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
    return figure
