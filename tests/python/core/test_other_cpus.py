"""The kernels that are chosen on x86 CPUs which QEMU stands in for."""

import platform
import shutil
import subprocess
import sys

import pytest

import tightkv._core

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"),
    reason="needs qemu-user on x86-64",
)

# The extension alone, since NumPy takes seconds to import under emulation.
ASK = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("_core", sys.argv[1])
spec.loader.exec_module(core := importlib.util.module_from_spec(spec))
print(*core.supported_isas())
"""
CPUS = {
    "hygon": ("Dhyana", "avx2 scalar"),
    "zhaoxin": ("Haswell,vendor=  Shanghai  ", "avx2 scalar"),
    "centaur": ("Haswell,vendor=CentaurHauls", "avx2 scalar"),
    "no_avx2": ("Dhyana,-avx2", "scalar"),
    "no_fma": ("Haswell,-fma", "scalar"),
    "wide_registers_not_saved": ("Haswell,-xsave", "scalar"),
}


@pytest.mark.parametrize(("cpu", "isas"), CPUS.values(), ids=CPUS)
def test_kernels_follow_a_cpus_features_whoever_made_it(cpu, isas):
    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-S", "-c", ASK, tightkv._core.__file__]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.strip() == isas, result.stderr
