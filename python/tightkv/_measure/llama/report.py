"""Tables, JSON and the plot of the llama.cpp suites."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator
from rich.table import Table

from tightkv._measure.llama.caches import F16, Q4_0
from tightkv._measure.llama.rows import Measure, Row
from tightkv._measure.output import number, table, write_json
from tightkv._measure.plots import DPI, plot_contestant

# What a cost is compared with. A speed is compared with the fastest stock cache's.
_BASELINES = dict.fromkeys([Measure.MEMORY, Measure.SAVING, Measure.RESTORING], F16.name)
_BASELINES[Measure.KL] = Q4_0.name


def case_table(case: Sequence[Row]) -> Table:
    measure = case[0].measure
    if measure in _BASELINES:
        baseline = next(row for row in case if row.contestant == _BASELINES[measure])
    else:
        stock = (row for row in case if not row.contestant.startswith("tightkv"))
        baseline = max(stock, key=lambda row: row.value)
    quartiles = "Quartiles" if case[0].quartiles else ""
    headings = (
        f"{case[0].tokens:,} tokens",
        measure.value,
        quartiles,
        f"Against {baseline.contestant}",
    )
    rows = (
        [
            row.contestant,
            number(row.value),
            "-".join(map(number, row.quartiles or ())),
            f"{row.value / baseline.value:.2f}x" if baseline.value > 0 else "",
        ]
        for row in case
    )
    return table(headings, rows)


def save(rows: Sequence[Row], setting: dict[str, str], folder: Path, suite: str) -> None:
    document = {**setting, "results": [dataclasses.asdict(row) for row in rows]}
    write_json(folder / f"{suite}.json", document)
    if any(row.measure == Measure.READING for row in rows):
        _plot(rows, setting).savefig(folder / f"{suite}.png", dpi=DPI)


def _plot(rows: Sequence[Row], setting: dict[str, str]) -> Figure:
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    panels = figure.subplots(1, 2, sharex=True, subplot_kw={"yscale": "log"})
    depths = sorted({row.tokens for row in rows if row.measure == Measure.DECODING})
    names = list(dict.fromkeys(row.contestant for row in rows))
    for axes, measure in zip(panels, (Measure.DECODING, Measure.READING), strict=True):
        points = [row for row in rows if row.measure == measure]
        for name in dict.fromkeys(row.contestant for row in points):
            own = [row for row in points if row.contestant == name]
            tokens, values = [row.tokens for row in own], [row.value for row in own]
            quartiles = (row.quartiles for row in own if row.quartiles)
            plot_contestant(axes, name, tokens, values, quartiles, f"C{names.index(name)}")
        axes.set_xticks(depths, [f"{depth:,}" for depth in depths])
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_locator(NullLocator())
        axes.set(xlabel="Tokens in the cache", ylabel=measure.value)
        axes.grid(alpha=0.3)
    panels[0].legend(fontsize=8)
    title = "{model} in {host}\n{machine}".format(**setting)
    figure.suptitle(title, fontsize=10, parse_math=False)
    return figure
