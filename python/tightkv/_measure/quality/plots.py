"""Quality against true bytes, and a map of the tokens that each head kept."""

from collections.abc import Callable, Sequence
from itertools import cycle
from pathlib import Path
from typing import TypeVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from tightkv._measure.plots import DPI
from tightkv._measure.plots import plot_shares as plot_shares
from tightkv._measure.quality.kl import KlResult
from tightkv._measure.quality.recall import RecallResult
from tightkv._measure.quality.tasks import TaskResult

_Result = TypeVar("_Result", KlResult, RecallResult, TaskResult)

_MAP_COLUMNS = 500


def plot_quality(
    kl: Sequence[KlResult],
    recall: Sequence[RecallResult],
    tasks: Sequence[TaskResult],
    title: str,
    path: Path,
) -> None:
    panels = bool(kl) + bool(recall) + bool(tasks)
    figure = Figure(figsize=(6.5 * panels, 4), layout="constrained")
    figure.suptitle(title)
    if recall:
        axes = figure.add_subplot(1, panels, 1, ylabel="Facts recalled, %", ylim=(-3, 103))
        _plot_families(axes, recall, lambda result: 100 * result.facts.right / result.facts.total)
    if tasks:
        axes = figure.add_subplot(1, panels, 1 + bool(recall), ylabel="Score", ylim=(-3, 103))
        _plot_families(axes, tasks, lambda result: 100 * result.score)
    if kl:
        axes = figure.add_subplot(1, panels, panels, ylabel="Mean KL, nats")
        axes.set_yscale("symlog", linthresh=1e-6)  # An exact cache scores 0.
        _plot_families(axes, kl, lambda result: result.mean)
    figure.savefig(path, dpi=DPI)


def plot_kept_tokens(result: RecallResult, path: Path) -> None:
    """A row per head, darker where more of its tokens were kept. Windowed layers are left out."""
    heads = [(layer, held) for layer, lanes in enumerate(result.held) for held in lanes]
    tokens = 1 + max(int(held[-1]) for _, held in heads)
    run = -(-tokens // _MAP_COLUMNS)  # Tokens in a column.
    sizes = np.bincount(np.arange(tokens) // run)
    kept = [100 * np.bincount(held // run, minlength=len(sizes)) / sizes for _, held in heads]

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.add_subplot(
        title=f"Tokens kept: {result.setting.label}",
        xlabel="Position",
        ylabel="Layer, with a row for each KV head",
    )
    extent = (0, tokens, len(heads), 0)
    image = axes.imshow(
        kept, cmap="Blues", vmin=0, vmax=100, aspect="auto", interpolation="nearest", extent=extent
    )
    layers = [layer for layer, _ in heads]
    labelled = sorted(set(layers))[:: max(1, len(result.held) // 6)]
    axes.set_yticks([layers.index(layer) for layer in labelled], map(str, labelled))
    figure.colorbar(image, label="% kept")
    figure.savefig(path, dpi=DPI)


def _plot_families(
    axes: Axes, results: Sequence[_Result], quality: Callable[[_Result], float]
) -> None:
    """A line for the settings that differ only in the fraction kept."""
    families = dict.fromkeys(result.setting.family for result in results)
    for family, marker in zip(families, cycle("osD"), strict=False):
        points = sorted(
            (result.bytes / 1e6, quality(result))
            for result in results
            if result.setting.family == family and result.setting.working_set == 1
        )
        axes.plot(*zip(*points, strict=True), marker=marker, label=family)
    axes.set(xscale="log", xlabel="Memory held, MB")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
