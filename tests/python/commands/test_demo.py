import os
import subprocess
import sys
from pathlib import Path

import pytest

import tiny_gguf

pytest.importorskip("llama_cpp")

ROOT = Path(__file__).parents[3]


@pytest.fixture(autouse=True)
def no_spinning(monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")


def demo(model, launcher=()):
    words = [*launcher, sys.executable, ROOT / "examples/demo.py", model, "--tokens", "700"]
    return subprocess.run(words, capture_output=True, text=True)


def make(*words):
    environment = {name: value for name, value in os.environ.items() if "MAKE" not in name}
    return subprocess.run(
        ["make", *words], cwd=ROOT, env=environment, capture_output=True, text=True
    )


def test_it_compares_the_caches(tmp_path):
    result = demo(tiny_gguf.write("gemma2", tmp_path / "model.gguf"))
    assert (result.returncode, result.stderr) == (0, "")
    for part in [
        "stock f16, -fa off",
        "tightkv: serving",
        "as fast as the faster stock setting",
        "tightkv: reused 6",
        "after every start",
    ]:
        assert part in " ".join(result.stdout.split())


def test_nothing_is_compared_if_the_plugin_does_not_serve(tmp_path):
    result = demo(tiny_gguf.write("mpt", tmp_path / "model.gguf"))
    assert (result.returncode, result.stdout.strip()) == (1, "")
    assert "the plugin did not serve the cache" in result.stderr
    assert "ALiBi" in result.stderr


def test_nothing_is_compared_if_the_plugin_serves_the_stock_cache_too(tmp_path):
    launcher = sys.executable, "-m", "tightkv", "run"
    result = demo(tiny_gguf.write("llama", tmp_path / "model.gguf"), launcher)
    assert result.returncode == 1
    assert "the plugin took over stock f16" in result.stderr


def test_a_damaged_model_gets_one_line(tmp_path):
    model = tiny_gguf.write("llama", tmp_path / "model.gguf")
    model.write_bytes(model.read_bytes()[:10_000])
    result = demo(model)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "check that the file is whole" in result.stderr


def test_make_takes_any_path_and_checks_it(tmp_path):
    model = tmp_path / """it's a  "$(model)" `1`.gguf"""
    assert "cannot read the model" in make("check-model", f"MODEL={model}").stderr
    model.write_text("text")
    assert "is not in the GGUF format" in make("check-model", f"MODEL={model}").stderr
    tiny_gguf.write("llama", model)
    assert make("check-model", f"MODEL={model}").returncode == 0
