"""Writes findings as Markdown tables, JSON and plots."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import tightkv
from tightkv._evaluation.kl import KlResult
from tightkv._evaluation.plots import plot_kept_tokens, plot_quality
from tightkv._evaluation.recall import RecallResult
from tightkv._evaluation.study import Findings


def write_report(findings: Findings, folder: Path) -> str:
    """Writes quality.md, .json and .png, and kept.png after an eviction. Returns the tables."""
    tables = [_kl_table(findings.kl)] if findings.kl else []
    tables += [_recall_table(findings.recall)] if findings.recall else []
    markdown = "\n\n".join(tables) + "\n"
    (folder / "quality.md").write_text(markdown, encoding="utf-8")
    (folder / "quality.json").write_text(_json(findings), encoding="utf-8")
    plot_quality(findings.kl, findings.recall, Path(findings.model).name, folder / "quality.png")

    thinned = [r for r in findings.recall if r.setting.keep < 1 and any(r.held)]
    if thinned:
        plot_kept_tokens(thinned[0], folder / "kept.png")
    else:
        (folder / "kept.png").unlink(missing_ok=True)  # An earlier run's would mislead.
    return markdown


def _json(findings: Findings) -> str:
    record = asdict(findings)
    record["isa"] = tightkv.isa()
    for result in record["recall"]:
        result["tokens_held"] = [[len(head) for head in layer] for layer in result.pop("held")]
    return json.dumps(record, indent=2) + "\n"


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
    rows = [["Cache", "MB", "Smaller", *header]]
    for result, own_cells in zip(results, cells, strict=True):
        size = [f"{result.bytes / 1e6:.2f}", f"{result.float16_bytes / result.bytes:.1f}x"]
        rows.append([result.setting.label, *size, *own_cells])
    label_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    rows.insert(1, ["-" * label_width, *("-" * (width - 1) + ":" for width in widths)])
    lines = ([label.ljust(label_width), *map(str.rjust, rest, widths)] for label, *rest in rows)
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
