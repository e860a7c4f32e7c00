import json

import pytest
import torch

from tightkv._cli import main
from tightkv._measure import timing
from tightkv._measure.speed import contestants, onnx_runtime, suites
from tightkv._measure.speed.workload import Shape, Workload


@pytest.fixture(autouse=True)
def small_working_set(monkeypatch):
    monkeypatch.setattr(timing, "_MOST_COPIES", 2)


@pytest.mark.parametrize(("queries", "batch"), [(1, 2), (40, 1), (400, 2)])
def test_every_contestant_solves_the_same_problem(queries, batch):
    work = Workload(Shape(tokens=400, queries=queries, heads=6, kv_heads=2, dim=64, batch=batch))
    entries = [contestants.tight(work, "int8"), *contestants.baselines(work)]
    assert all(entry.error < 0.03 for entry in entries + onnx_runtime.contestants(work)[:1])


def test_a_wrong_result_stops_the_benchmark():
    work = Workload(Shape(tokens=100))
    entry = timing.Contestant("careless", print, 0)
    with pytest.raises(RuntimeError, match="careless is wrong"):
        contestants.checked(work, entry, torch.zeros_like(work.q), "int4")


def test_bench_writes_a_table_json_and_plots(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(suites, "Workload", lambda shape: Workload(Shape(200, heads=2, kv_heads=1)))
    assert main(["bench", "--suite", "batch", "--rounds", "1", "--output", str(tmp_path)]) == 0
    assert "tightkv int4" in capsys.readouterr().out
    results = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert {row["case"] for row in results} == {"1", "2", "4", "8", "16", "32"}
    assert (tmp_path / "batch.png").read_bytes().startswith(b"\x89PNG")


def test_the_slowest_step_is_set_beside_the_median_one():
    for median, slowest in suites.steps(rounds=1):
        assert (median.contestant, slowest.contestant) == ("median step", "slowest step")
        assert median.case == slowest.case
