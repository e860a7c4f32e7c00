"""Writes findings as Markdown tables, JSON and plots."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import tightkv
from tightkv._measure.output import markdown, table, write_json
from tightkv._measure.quality.kl import KlResult
from tightkv._measure.quality.plots import plot_kept_tokens, plot_quality
from tightkv._measure.quality.recall import RecallResult
from tightkv._measure.quality.study import Findings


def write_report(findings: Findings, folder: Path) -> str:
    """Writes quality.md, .json and .png, and kept.png after an eviction. Returns the tables."""
    tables = [_kl_table(findings.kl)] if findings.kl else []
    tables += [_recall_table(findings.recall)] if findings.recall else []
    text = "\n\n".join(tables) + "\n"
    (folder / "quality.md").write_text(text, encoding="utf-8")
    write_json(folder / "quality.json", _record(findings))
    plot_quality(findings.kl, findings.recall, Path(findings.model).name, folder / "quality.png")

    thinned = [r for r in findings.recall if r.setting.keep < 1 and any(r.held)]
    if thinned:
        plot_kept_tokens(thinned[0], folder / "kept.png")
    else:
        (folder / "kept.png").unlink(missing_ok=True)  # An earlier run's would mislead.
    return text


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
    columns = 3 if results[0].free_answers.total else 2
    return _table(
        results,
        ["Facts", "Quoted tokens", "Free answers"][:columns],
        [[str(r.facts), str(r.quoted_tokens), str(r.free_answers)][:columns] for r in results],
    )


def _table(
    results: Sequence[KlResult | RecallResult], header: list[str], cells: list[list[str]]
) -> str:
    rows = []
    for result, own_cells in zip(results, cells, strict=True):
        size = [f"{result.bytes / 1e6:.2f}", f"{result.float16_bytes / result.bytes:.1f}x"]
        rows.append([result.setting.label, *size, *own_cells])
    return markdown(table(["Cache", "MB", "Smaller", *header], rows))
