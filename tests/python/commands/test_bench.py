import json

import pytest

import contestants
import onnx_runtime
import suites
import workload
from run import main
from tightkv._measure import timing
from workload import Shape, Workload


@pytest.fixture(autouse=True)
def small_working_set(monkeypatch):
    monkeypatch.setattr(workload, "_MOST_COPIES", 2)


@pytest.mark.parametrize(("queries", "batch"), [(1, 2), (40, 1), (400, 2)])
def test_every_contestant_solves_the_same_problem(queries, batch):
    work = Workload(Shape(tokens=400, queries=queries, heads=6, kv_heads=2, dim=64, batch=batch))
    entries = [contestants.tight(work, "int8"), *contestants.baselines(work)]
    assert all(entry.error < 0.03 for entry in entries + onnx_runtime.contestants(work)[:1])


@pytest.mark.parametrize(
    ("format", "coarser"), [("exact", "int4"), ("int8", "int4"), ("int4", "int3"), ("int3", "int2")]
)
def test_a_result_that_lacks_a_bit_stops_the_benchmark(format, coarser):
    work, entry = Workload(Shape(tokens=4000)), timing.Contestant("careless", print, 0)

    def output(format):
        sequence = contestants.make_cache(work.shape, format).sequence()
        sequence.append(0, work.k, work.v)
        return sequence.attend(0, work.q)

    contestants.checked(work, entry, output(format), format)
    with pytest.raises(RuntimeError, match="careless is wrong"):
        contestants.checked(work, entry, output(coarser), format)


def test_bench_writes_a_table_json_and_plots(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(suites, "Workload", lambda shape: Workload(Shape(200, heads=2, kv_heads=1)))
    main(["--suite", "batch", "--rounds", "1", "--output", str(tmp_path)])
    assert "tightkv int4" in capsys.readouterr().out
    results = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert {row["case"] for row in results} == {"1", "2", "4", "8", "16", "32"}
    assert (tmp_path / "batch.png").read_bytes().startswith(b"\x89PNG")


def test_the_slowest_step_is_set_beside_the_median_one():
    for median, slowest in suites.steps(rounds=1):
        assert (median.contestant, slowest.contestant) == ("median step", "slowest step")
        assert median.case == slowest.case
