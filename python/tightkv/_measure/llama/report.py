"""Tables and JSON of the llama.cpp suites."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from rich.table import Table

from tightkv._measure.llama.caches import F16, Q4_0
from tightkv._measure.llama.rows import Measure, Row
from tightkv._measure.output import number, table, write_json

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
