"""One allocation of the plugin's fails, inside real llama.cpp. No decode may then be wrong."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from llama_cpp_plugin.twins import EXACT, Twins, divergence
from llama_process import Context, Worker
from systems import linux_only
from tiny_gguf import words

pytestmark = linux_only

NEVER = 10**9


def preloading(name, folder):
    library = folder / "library.so"
    compiler = "c++" if name.endswith(".cpp") else "cc"
    subprocess.run(
        [compiler, "-shared", "-fPIC", Path(__file__).with_name(name), "-o", library], check=True
    )
    return Worker(plugin=True, environment={"LD_PRELOAD": str(library)})


@pytest.fixture(scope="module")
def failing(tmp_path_factory):
    with preloading("failing_malloc.c", tmp_path_factory.mktemp("malloc")) as worker:
        yield worker


def converse(context):
    """The logits of each decode, up to the first that fails."""
    rng, found = np.random.default_rng(0), []

    def feed(seq, count):
        status, logits = context.decode([(token, [seq]) for token in words(rng, count)])
        found.extend([logits] if status == 0 else [])
        return status == 0

    def shift():
        context.remove(0, 4, 10)
        context.move(0, 10, -1, -6)

    def restore():
        state = context.save(0)
        context.remove(0)
        context.restore(state, 0)

    if feed(0, 150):
        for change, seq in [(restore, 0), (lambda: context.copy(0, 1), 1), (shift, 0)]:
            change()
            if not (feed(seq, 1) and feed(seq, 20)):
                break
    return found


@pytest.mark.parametrize(
    ("name", "form", "format", "tolerance"),
    [
        ("llama", {}, "exact", EXACT),
        ("llama", {}, "int8", 1e-3),
        ("deepseek2", {"flash": "off"}, "exact", EXACT),
        ("llama", {"flash": "off", "type_k": "q8_0"}, "int8", 3e-3),
    ],
    ids=["exact", "int8", "latent", "quantized_unfused"],
)
def test_every_decode_fails_or_is_right_and_other_slots_keep_their_tokens(
    failing, context, model, unified, name, form, format, tolerance
):
    options = {"n_seq_max": 3, "kv_unified": unified} | form
    stock = context(name, plugin=False, **options)
    ours = Context(failing, model(name), FORMAT=format, RECENT=16, **options)
    bystander = Twins(stock, ours, tolerance=tolerance, may_leave=True)
    bystander.feed(100, 2)
    expected = converse(stock)

    def decodes_right(failing_allocation):
        for seq in 0, 1:
            ours.remove(seq)
        failing.call("fail_allocation", failing_allocation)
        found = converse(ours)
        left = failing.call("fail_allocation", NEVER)
        for right, logits in zip(expected, found, strict=False):
            assert divergence(right, logits).max() <= tolerance, (
                failing_allocation,
                ours.lines[-3:],
            )
        bystander.feed(3, 2)
        bystander.remove(2, 100)
        return len(found), failing_allocation - left

    decodes, allocations = decodes_right(NEVER)
    assert decodes == len(expected)
    counts = {decodes_right(number)[0] for number in range(1, allocations, allocations // 200 + 1)}
    assert counts >= set(range(len(expected) - 1))
    assert any("out of memory" in line for line in ours.lines)
    assert decodes_right(NEVER)[0] == len(expected)


def test_what_ggml_throws_in_a_graph_reaches_the_caller(context, model, tmp_path):
    with preloading("throwing_new.cpp", tmp_path) as worker:
        pair = Twins(context(plugin=False), Context(worker, model("llama"), FORMAT="exact"))
        pair.feed(2)
        pair.ours.set_threads(8, 8)  # So ggml needs a larger work buffer.
        assert pair.ours.decode_as_ggml_throws(pair.entries(90)) == 99
