"""What the plugin cannot serve gets one line, and then stock's answers."""

import subprocess
import sys

import pytest

import tightkv.llama_cpp
from llama_cpp_plugin.twins import LEAVING, layers
from llama_process import clean_environment

CASES = {
    "flash_off": ("llama", {"flash": "off"}, ["flash attention is off"]),
    "alibi": ("mpt", {}, ["ALiBi"]),
    "latent": ("deepseek2", {}, ["latent attention"]),
    "q8_0": ("llama", {"type_k": "q8_0", "type_v": "q8_0"}, ["q8_0"]),
    "q8_0_keys": ("llama", {"type_k": "q8_0"}, ["q8_0"]),
    "q4_0_values": ("llama", {"type_v": "q4_0"}, ["q4_0"]),
    "f32": ("llama", {"type_k": "f32", "type_v": "f32"}, ["f32"]),
    "format": ("llama", {"FORMAT": "int5"}, ["TIGHTKV_FORMAT", "int5"]),
    "value_format": ("llama", {"VALUE_FORMAT": "q4_0"}, ["TIGHTKV_VALUE_FORMAT", "q4_0"]),
    "negative_recent": ("llama", {"RECENT": -7}, ["TIGHTKV_RECENT", "-7"]),
    "wordy_switch": ("llama", {"SKIP_VALUES": "no"}, ["TIGHTKV_SKIP_VALUES", "no"]),
    "wordy_recent": ("llama", {"RECENT": "12k"}, ["TIGHTKV_RECENT", "12k"]),
}


@pytest.mark.parametrize(("name", "options", "reasons"), CASES.values(), ids=CASES)
def test_llama_cpp_goes_on_with_its_own_cache(twins, name, options, reasons):
    # No difference is allowed at all, and int2 would make a large one.
    pair = twins(name, tolerance=0, may_leave=True, n_seq_max=2, **{"FORMAT": "int2"} | options)
    pair.interleave({0: 250, 1: 20})
    pair.restore(pair.save(0), 1)
    pair.shift(0, 4, 50)
    pair.probe(0, 1)
    [line] = pair.ours.lines
    assert layers(LEAVING, [line]) == [0, 1]
    why, _, remedy = line.partition("; ")
    assert all(reason in why for reason in reasons)
    assert remedy


def test_a_refusal_concerns_one_context_only(twins):
    refused, served = twins(flash="off", may_leave=True), twins()
    for _ in range(2):
        refused.feed(100)
        served.feed(100)
    assert layers(LEAVING, refused.ours.lines) == [0, 1]


@pytest.mark.parametrize("format", ["int4", "nonsense"])
@pytest.mark.parametrize(
    "command",
    [["sh", "-c", "echo fine | cat; exit 3"], [sys.executable, "-c", "print('fine'); exit(3)"]],
    ids=["sh", "python"],
)
def test_the_preload_leaves_other_programs_alone(command, format):
    preload = {"LD_PRELOAD": str(tightkv.llama_cpp.library_path()), "TIGHTKV_FORMAT": format}
    result = subprocess.run(command, env=clean_environment() | preload, capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (3, b"fine\n", b"")
