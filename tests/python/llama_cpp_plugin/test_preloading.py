"""`tightkv run` on programs that load no back ends, which only LD_PRELOAD or its like can enter."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from llama_cpp_plugin.app import SOURCE, assert_exact_and_reused_the_second_time, run_app
from llama_process import clean_environment

RUN = [sys.executable, "-m", "tightkv", "run"]


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    """Linked to llama-cpp-python's libraries."""
    package = Path(importlib.util.find_spec("llama_cpp").origin).parent
    program, libraries = tmp_path_factory.mktemp("app") / "app", package / "lib"
    linked = "-L", libraries, "-lllama", f"-Wl,-rpath,{libraries}"
    headers = "-I", package.with_name("include")
    subprocess.run(["cc", "-w", *headers, SOURCE, *linked, "-o", program], check=True)
    return program


def test_a_program_in_c_gives_stocks_logits_and_reuses_a_prompt(app, model, store):
    expected, lines = run_app([app], model("llama"))
    assert lines == []
    command = [*RUN, "--format", "exact", "--store", store, "--", app]
    assert_exact_and_reused_the_second_time(expected, lambda: run_app(command, model("llama")))


@pytest.mark.parametrize("launcher", [[], [sys.executable, "-c"]], ids=["itself", "launched"])
def test_a_fork_whose_ggml_has_no_devices_is_told_of_and_still_runs(tmp_path, launcher):
    """As in ik_llama.cpp, its contexts call the CPU back end by name."""
    (tmp_path / "llama.c").write_text(
        "int ggml_backend_cpu_init(void) { return 7; }\n"
        "int llama_backend_init(void) { return ggml_backend_cpu_init(); }\n"
    )
    (tmp_path / "main.c").write_text(
        "int llama_backend_init(void);\nint main(void) { return llama_backend_init(); }\n"
    )
    library, program = tmp_path / "libllama.so", tmp_path / "llama-server"
    subprocess.run(["cc", "-shared", "-fPIC", tmp_path / "llama.c", "-o", library], check=True)
    subprocess.run(["cc", tmp_path / "main.c", library, "-o", program], check=True)
    start = f"import os; os.execl({str(program)!r}, 'llama-server')" if launcher else program
    result = subprocess.run(
        [*RUN, *launcher, start], env=clean_environment(), capture_output=True, text=True
    )
    assert result.returncode == 7
    [line] = result.stderr.splitlines()
    assert "ik_llama.cpp" in line
    assert "use a recent llama.cpp from upstream" in line
