"""Writes findings as Markdown tables, JSON and plots."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import tightkv
from tightkv._measure.output import markdown, number, optional_plots, table, write_json
from tightkv._measure.quality.kl import KlResult
from tightkv._measure.quality.recall import RecallResult
from tightkv._measure.quality.study import Findings
from tightkv._measure.quality.tasks import TaskResult
from tightkv._measure.shares import ShareResult


def write_report(findings: Findings, folder: Path) -> str:
    """Writes quality.md, .json and .png, and kept.png and working_set.png if they apply.

    Returns the tables.
    """
    tables = [_kl_table(findings.kl)] if findings.kl else []
    tables += [_recall_table(findings.recall)] if findings.recall else []
    tables += _task_tables(findings.tasks) if findings.tasks else []
    text = "\n\n".join(tables) + "\n"
    (folder / "quality.md").write_text(text, encoding="utf-8")
    write_json(folder / "quality.json", _record(findings))
    for name in "quality.png", "kept.png", "working_set.png":
        (folder / name).unlink(missing_ok=True)  # An earlier run's would mislead.
    if plots := optional_plots("quality"):
        results, title = (findings.kl, findings.recall, findings.tasks), Path(findings.model).name
        plots.plot_quality(*results, title, folder / "quality.png")
        if thinned := [r for r in findings.recall if r.setting.keep < 1 and any(r.held)]:
            plots.plot_kept_tokens(thinned[0], folder / "kept.png")
        if shares := _shares(findings):
            plots.plot_shares(shares, title, folder / "working_set.png")
    return text


def _shares(findings: Findings) -> list[ShareResult]:
    """By the facts, or else by the tasks. The full cache, which comes first, is left out."""
    scored: list[tuple[RecallResult | TaskResult, float]] = [
        (result, result.facts.right / result.facts.total) for result in findings.recall
    ] or [(result, result.score) for result in findings.tasks]
    return [
        ShareResult(result.setting.stored, result.setting.working_set, score, speed)
        for result, score in scored[1:]
        if (speed := result.tokens_per_second)
    ]


def _record(findings: Findings) -> dict[str, Any]:
    record = asdict(findings)
    record["isa"] = tightkv.isa()
    for result in record["recall"]:
        result["tokens_held"] = [[len(head) for head in layer] for layer in result.pop("held")]
    return record


def _kl_table(results: Sequence[KlResult]) -> str:
    header = ["Mean KL", "Median", "99th percentile", "Same top token"]
    return _table(
        results,
        header,
        [
            [f"{r.mean:.6f}", f"{r.median:.6f}", f"{r.p99:.6f}", f"{r.same_top_token:.1%}"]
            for r in results
        ],
    )


def _recall_table(results: Sequence[RecallResult]) -> str:
    columns = 4 if results[0].free_answers.total else 3
    cells = [
        [str(r.facts), f"{r.answers_kl:.4f}", str(r.quoted_tokens), str(r.free_answers)][:columns]
        for r in results
    ]
    header = ["Facts", "KL on answers", "Quoted tokens", "Free answers"][:columns]
    return _table(results, header, cells)


def _task_tables(results: Sequence[TaskResult]) -> list[str]:
    """The totals, and the score of each task if there are several."""
    cells = [
        [
            f"{sum(answer.score for answer in r.answers):.4g}/{len(r.answers)}",
            f"{100 * r.score:.1f}",
            f"{r.answers_kl:.4f}",
        ]
        for r in results
    ]
    tables = [_table(results, ["Right", "Score", "KL on answers"], cells)]
    scores = [result.scores() for result in results]
    if len(scores[0]) > 1:
        # A name from the user's file must not drive the terminal.
        rows = [
            [repr(task)[1:-1], *(f"{100 * fmean(own[task]):.1f}" for own in scores)]
            for task in scores[0]
        ]
        tables.append(markdown(table(["Task", *(r.setting.label for r in results)], rows)))
    return tables


def _table(
    results: Sequence[KlResult | RecallResult | TaskResult],
    header: list[str],
    cells: list[list[str]],
) -> str:
    rows, speeds = [], [getattr(result, "tokens_per_second", 0) for result in results]
    if any(speeds):
        header = [*header, "Tokens/s"]
        cells = [[*own, number(speed)] for own, speed in zip(cells, speeds, strict=True)]
    for result, own_cells in zip(results, cells, strict=True):
        smaller = result.float16_bytes / result.bytes
        size = [f"{result.bytes / 1e6:.2f}", f"{smaller:.1f}x", f"{16 / smaller:.2f}"]
        rows.append([result.setting.label, *size, *own_cells])
    return markdown(table(["Cache", "MB", "Smaller", "Bits", *header], rows))
