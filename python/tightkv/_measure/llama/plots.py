"""Each cache's speed against the tokens that it holds."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from tightkv._measure.llama.rows import Measure, Row
from tightkv._measure.plots import DPI, plot_contestant
from tightkv._measure.plots import plot_shares as plot_shares


def plot_speeds(rows: Sequence[Row], setting: dict[str, str], path: Path) -> None:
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
    figure.savefig(path, dpi=DPI)
