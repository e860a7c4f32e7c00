import json

import pytest

import tiny_gguf
from tightkv._cli import main
from tiny_models import prose

pytest.importorskip("llama_cpp")


@pytest.fixture(autouse=True)
def no_spinning(monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")


@pytest.fixture
def bench(tmp_path, capsys):
    """Runs a suite on a tiny model, and returns its status, results and errors."""

    def run(suite, *options, model="llama"):
        path = tiny_gguf.write(model, tmp_path / "model.gguf")
        common = "--model", path, "--rounds", 1, "--threads", 1, "--output", tmp_path
        status = main(["bench", "--suite", suite, *map(str, common + options)])
        saved = tmp_path / f"{suite}.json"
        rows = json.loads(saved.read_text())["results"] if saved.exists() else []
        return status, rows, capsys.readouterr().err

    return run


def test_speed_and_memory_of_every_cache(bench, tmp_path):
    status, rows, _ = bench("llama-cpp", "--depths", 4100, 10**6, "--tokens", 520, model="wide")
    assert status == 0
    cases = {}
    for row in rows:
        cases.setdefault(row["measure"].partition(",")[0], {})[row["contestant"]] = row["value"]
    assert {measure: len(case) for measure, case in cases.items()} == {
        "Decoding": 6,
        "Reading a batch": 4,
        "Reading a whole prompt": 4,
        "Resident memory for the cache": 6,
        "Saving a slot": 6,
        "Restoring a slot": 6,
    }
    memory = cases["Resident memory for the cache"]
    assert memory["stock f16, -fa on"] == pytest.approx(4100 * 8192 / 1e6, rel=0.15)
    assert memory["tightkv int4"] < 0.6 * memory["stock f16, -fa on"]
    assert (tmp_path / "llama-cpp.png").read_bytes().startswith(b"\x89PNG")


def test_speed_on_a_text_which_must_be_long_enough(bench, tmp_path):
    (tmp_path / "text").write_text(prose(40))
    options = "--text", tmp_path / "text", "--tokens", 0, "--depths"
    status, _, errors = bench("llama-cpp", *options, 4000)
    assert status != 0
    assert "4,000 are to be read" in errors
    status, rows, _ = bench("llama-cpp", *options, 600)
    assert status == 0
    assert {row["tokens"] for row in rows} == {600}


def test_kl_ranks_the_caches(bench, tmp_path):
    (tmp_path / "text").write_text(prose(80))
    status, rows, _ = bench("llama-cpp-kl", "--text", tmp_path / "text", "--tokens", 1664)
    kl = {row["contestant"]: row["value"] for row in rows}
    assert status == 0
    assert kl["tightkv exact"] < 1e-4
    assert 0 < kl["tightkv int8"] < kl["tightkv int4"] < kl["stock q4_0"]
    assert kl["tightkv int4, -ctk q4_0"] < kl["stock q4_0"]
    assert kl["tightkv int4, restored 8 times"] == pytest.approx(kl["tightkv int4"], rel=0.1)
    assert 0 < kl["tightkv int4, shifted 12 times"] < 2 * kl["tightkv int4"]


def test_eval_takes_a_gguf_file(tmp_path):
    (tmp_path / "text").write_text(prose(80))
    model = tiny_gguf.write("llama", tmp_path / "model.gguf")
    options = tmp_path / "text", "--model", model, "--output", tmp_path, "--kl-tokens", 1664
    assert main(["eval", *map(str, options), "--format", "int8", "int2"]) == 0
    rows = json.loads((tmp_path / "llama-cpp-kl.json").read_text())["results"]
    kl = {row["contestant"]: row["value"] for row in rows}
    assert 0 < kl["tightkv int8"] < kl["stock q4_0"] < kl["tightkv int2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "none"], "cannot read the model 'none'"),
        (["--model", __file__], "is not in the GGUF format"),
        (["--model", "x", "--suite", "llama-cpp-kl"], "add --text FILE"),
        (["--model", "x", "--suite", "llama-cpp-kl", "--depths", "0"], "--depths has no effect"),
    ],
)
def test_bad_options_are_refused(arguments, message, capsys):
    assert main(["bench", *arguments]) == 1
    assert message in capsys.readouterr().err


def test_eval_gives_answers_and_speed_for_each_working_set(tmp_path, capsys):
    (tmp_path / "text").write_text(prose(300))
    model = tiny_gguf.write("llama", tmp_path / "model.gguf")
    options = tmp_path / "text", "--model", model, "--output", tmp_path, "--facts", 2
    shares = "--format", "int4", "--recall-tokens", 5000, "--working-set", 0.1, 0.5
    assert main(["eval", *map(str, options + shares)]) == 0
    [found] = json.loads((tmp_path / "working_set.json").read_text())["formats"]
    assert [row["share"] for row in found["results"]] == [1, 0.5, 0.1]
    assert 4800 < found["tokens"] <= 5100
    assert "Of the speed when empty" in capsys.readouterr().out
    assert (tmp_path / "working_set.png").read_bytes().startswith(b"\x89PNG")
