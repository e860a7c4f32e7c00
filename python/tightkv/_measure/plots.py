"""What the plots of speed share."""

from collections.abc import Iterable, Sequence

from matplotlib.axes import Axes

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
