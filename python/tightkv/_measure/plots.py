"""What the plots of speed share."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from tightkv._measure.shares import ShareResult

DPI = 100


def plot_contestant(
    axes: Axes,
    name: str,
    sizes: Sequence[int],
    medians: Sequence[float],
    quartiles: Iterable[tuple[float, float]],
    color: str | None = None,
) -> None:
    """A line, solid for tightkv and dashed for a peer, in a band between the quartiles."""
    style = "o-" if name.startswith("tightkv") else ".--"
    (line,) = axes.plot(sizes, medians, style, color=color, label=name)
    low, high = zip(*quartiles, strict=True)
    axes.fill_between(sizes, low, high, color=line.get_color(), alpha=0.2, linewidth=0)


def plot_shares(results: Sequence[ShareResult], title: str, path: Path) -> None:
    """Answers and speed against the share of the context that decoding reads."""
    figure = Figure(figsize=(9, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    answers, speed = figure.subplots(1, 2, sharex=True, subplot_kw={"xscale": "log"})
    for cache in dict.fromkeys(result.cache for result in results):
        own = sorted((r for r in results if r.cache == cache), key=lambda result: result.share)
        shares = [result.share for result in own]
        answers.plot(shares, [100 * result.score for result in own], "o-", label=cache)
        speed.plot(shares, [result.tokens_per_second for result in own], "o-")
    answers.set(ylabel="Answers right, %", ylim=(-3, 103))
    fastest = max(result.tokens_per_second for result in results)
    speed.set(ylabel="Decoding, tokens/s", ylim=(0, 1.08 * fastest))
    ticks = sorted({result.share for result in results})
    for axes in answers, speed:
        axes.set_xticks(ticks, [f"{share:g}" for share in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set(xlabel="Share read")
        axes.grid(alpha=0.3)
    answers.legend(fontsize="small")
    figure.savefig(path, dpi=DPI)
