"""What the plugin cannot serve gets one line, and then stock's answers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import tightkv.llama_cpp
from llama_cpp_plugin.server import PROGRAM, needs_server
from llama_cpp_plugin.twins import LEAVING, SERVING, Twins, layers
from llama_process import Context, Worker, clean_environment
from systems import linux_only

CASES = {
    "alibi": ("mpt", {}, ["ALiBi"]),
    "alibi_unfused": ("mpt", {"flash": "off"}, ["ALiBi"]),
    "watched_unfused": ("llama", {"flash": "off", "watch": "all"}, ["in pieces"]),
    "bf16": ("llama", {"type_v": "bf16"}, ["bf16"]),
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


def test_the_layers_beside_one_that_cannot_be_served_are(twins, unified):
    options = {"flash": "off", "watch": "kq_soft_max-1", "n_seq_max": 2, "kv_unified": unified}
    pair = twins("gemma2", may_leave=True, **options)
    pair.interleave({0: 250, 1: 20})
    pair.restore(pair.save(0), 1)
    pair.shift(0, 4, 50)
    pair.probe(0, 1)
    assert layers(LEAVING, pair.ours.lines) == [1]
    assert layers(SERVING, pair.ours.lines) == [0, 2, 3]


@pytest.mark.parametrize("flash", ["on", "off"])
def test_a_mask_that_the_model_computes_is_named(twins, flash):
    pair = twins("deepseek32", tolerance=0, may_leave=True, FORMAT="int2", flash=flash)
    pair.feed(250)
    pair.probe()
    [line] = pair.ours.lines
    assert layers(LEAVING, [line]) == [0, 1]
    assert "computes its attention mask" in line


def test_a_refusal_concerns_one_context_only(twins):
    refused, served = twins("mpt", may_leave=True), twins()
    for _ in range(2):
        refused.feed(100)
        served.feed(100)
    assert layers(LEAVING, refused.ours.lines) == [0, 1]


def test_a_ggml_that_reads_buffers_in_new_ways_is_served_by_the_old_ones(context, model):
    with Worker(plugin=True, future="batched_reads") as worker:
        pair = Twins(context(plugin=False), Context(worker, model("llama"), FORMAT="exact"))
        pair.feed(200)
        pair.restore(pair.save(0), 0)
        pair.probe()


def test_a_ggml_that_could_read_the_cache_unseen_keeps_its_own(context, model):
    with Worker(plugin=True, future="reads_by_the_back_end") as worker:
        ours = Context(worker, model("llama"), FORMAT="int2")
        Twins(context(plugin=False), ours, tolerance=0, may_leave=True).feed(300)
        [line] = worker.plugin_lines()
        assert "this llama.cpp is unknown" in line


@pytest.mark.parametrize(("options", "name"), [({}, "CPU_tightkv"), ({"type_k": "bf16"}, "CPU")])
def test_the_buffers_name_starts_with_cpu_and_is_ours_only_if_it_can_be_served(
    model, options, name
):
    with Worker(plugin=True) as worker:
        Context(worker, model("llama"), **options)
        assert f" {name} KV buffer size" in worker.errors()


@needs_server
@pytest.mark.parametrize(
    ("flags", "ours"), [("-fa 0", True), ("-fa 1 -ctk q8_0", True), ("-fa 1 -ctk bf16", False)]
)
def test_llama_bench_names_tightkv_only_if_it_serves(model, flags, ours):
    bench = [Path(PROGRAM).with_name("llama-bench"), "-m", model("llama"), *flags.split()]
    command = [
        sys.executable,
        "-m",
        "tightkv",
        "run",
        *bench,
        *["-p", "8", "-n", "0", "-r", "1", "-t", "1", "-o", "json"],
    ]
    output = subprocess.run(command, env=clean_environment(), capture_output=True, check=True)
    [result] = json.loads(output.stdout)
    assert ("tightkv" in result["backends"]) == ours


@pytest.mark.parametrize("format", ["int4", "nonsense"])
@pytest.mark.parametrize(
    "command",
    [["sh", "-c", "echo fine | cat; exit 3"], [sys.executable, "-c", "print('fine'); exit(3)"]],
    ids=["sh", "python"],
)
@linux_only
def test_the_preload_leaves_other_programs_alone(command, format):
    preload = {"LD_PRELOAD": str(tightkv.llama_cpp.library_path()), "TIGHTKV_FORMAT": format}
    result = subprocess.run(command, env=clean_environment() | preload, capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (3, b"fine\n", b"")
