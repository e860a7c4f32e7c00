"""An aarch64 llama-server under QEMU, with the plugin built for it. See `.ci/hosts arm`."""

import os
import shutil
from pathlib import Path

import pytest

from llama_cpp_plugin.other_builds import assert_exact_and_reused_after_a_restart

SERVER, PLUGIN = map(os.environ.get, ["TIGHTKV_ARM_SERVER", "TIGHTKV_ARM_PLUGIN"])
pytestmark = pytest.mark.skipif(not SERVER, reason="TIGHTKV_ARM_SERVER is not set")

# Those of a Raspberry Pi 4, a Graviton 2, and a recent phone.
CPUS = {"neon": "cortex-a72", "neon_dotprod": "neoverse-n1", "neon_i8mm": "max,sve=off,pauth=off"}


def emulator(cpu):
    return ["qemu-aarch64", "-cpu", cpu, "-L", "/usr/aarch64-linux-gnu"]


@pytest.mark.parametrize(("isa", "cpu"), CPUS.items(), ids=CPUS)
def test_two_copied_files_give_stocks_answers_and_reuse_a_prompt(model, tmp_path, isa, cpu):
    folder = shutil.copytree(Path(SERVER).parent, tmp_path / "bin", symlinks=True)
    shutil.copy(PLUGIN, folder / "libggml-cpu-tightkv.so")
    (folder / "tightkv.conf").write_text("format = exact\nstore = prompts\n")
    assert_exact_and_reused_after_a_restart(
        [*emulator(cpu), SERVER],
        [*emulator(cpu), folder / "llama-server"],
        model("llama"),
        {"TIGHTKV_ISA": isa},
    )


def test_the_preloaded_plugin_does_so_too(model, store):
    qemu = emulator(CPUS["neon_dotprod"])
    assert_exact_and_reused_after_a_restart(
        [*qemu, SERVER],
        [*qemu, "-E", f"LD_PRELOAD={PLUGIN}", SERVER],
        model("llama"),
        {"TIGHTKV_FORMAT": "exact", "TIGHTKV_STORE": str(store)},
    )
