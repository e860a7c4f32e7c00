"""One allocation of the plugin's fails, inside real llama.cpp. No decode may then be wrong."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from llama_cpp_plugin.twins import EXACT, divergence
from llama_process import Context, Worker
from tiny_gguf import words

NEVER = 10**9


@pytest.fixture(scope="module")
def failing(tmp_path_factory):
    library = tmp_path_factory.mktemp("malloc") / "failing_malloc.so"
    source = Path(__file__).with_name("failing_malloc.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    with Worker(plugin=True, environment={"LD_PRELOAD": str(library)}) as worker:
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

    context.clear(True)
    if feed(0, 150):
        for change, seq in [(restore, 0), (lambda: context.copy(0, 1), 1), (shift, 0)]:
            change()
            if not (feed(seq, 1) and feed(seq, 20)):
                break
    return found


def test_every_decode_fails_or_is_right_and_clearing_mends_it(failing, context, model, unified):
    options = {"n_seq_max": 2, "kv_unified": unified}
    expected = converse(context(plugin=False, **options))
    ours = Context(failing, model("llama"), FORMAT="exact", **options)

    def decodes_right(failing_allocation):
        failing.call("fail_allocation", failing_allocation)
        found = converse(ours)
        for stock, logits in zip(expected, found, strict=False):
            assert divergence(stock, logits).max() <= EXACT, (failing_allocation, ours.lines[-3:])
        return len(found)

    assert decodes_right(NEVER) == len(expected)
    allocations = NEVER - failing.call("fail_allocation", NEVER)
    counts = [decodes_right(number) for number in range(1, allocations, allocations // 250 + 1)]
    assert set(counts) == set(range(len(expected) + 1))
    assert any("out of memory" in line for line in ours.lines)
    assert decodes_right(NEVER) == len(expected)
