import gc
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tightkv
from reference import contents, make_cache, qkv
from systems import linux_only


@given(
    st.lists(
        st.tuples(st.sampled_from("aaaffcte"), st.integers(0, 9), st.integers(1, 300)), max_size=40
    )
)
def test_a_full_cache_refuses_and_stays_whole(steps):
    limit = 120_000
    cache = make_cache(format="int4", max_bytes=limit)
    seqs = [cache.sequence()]
    for action, which, tokens in steps:
        seq = seqs[which % len(seqs)]
        before = [contents(each) for each in seqs], cache.stats().bytes
        out = np.zeros((tokens, 1, 64), np.float32)
        try:
            if action == "a":
                seq.attend(0, *qkv(tokens), out=out)
            elif action == "f":
                seqs.append(seq.fork())
            elif action == "t":
                seq.truncate(tokens)
            elif action == "e":
                seq.evict(tokens / 300)
            elif len(seqs) > 1:
                seqs.remove(seq)
                seq.close()
        except tightkv.CacheFull:
            assert ([contents(each) for each in seqs], cache.stats().bytes) == before
            assert not out.any()
        assert cache.stats().bytes <= limit
    for seq in seqs:
        seq.close()
    assert cache.stats() == tightkv.Stats(bytes=0, reserved_bytes=0, sequences=0)


def test_the_limit_applies_to_what_a_call_leaves_behind():
    inputs = qkv(2000)
    unlimited = make_cache(format="int4")
    seq = unlimited.sequence()
    seq.attend(0, *inputs)
    needed = unlimited.stats().bytes
    cache = make_cache(format="int4", max_bytes=needed)
    seq = cache.sequence()
    seq.attend(0, *inputs)
    seq.evict(0.25)
    assert cache.stats().bytes < needed
    with pytest.raises(MemoryError, match=f"to {needed} bytes, but max_bytes is {needed - 1}"):
        make_cache(format="int4", max_bytes=needed - 1).sequence().attend(0, *inputs)


def test_a_hopeless_append_is_refused_at_once():
    huge = np.broadcast_to(np.float16(1), (2**30, 1, 64))
    with pytest.raises(tightkv.CacheFull, match="need at least"):
        make_cache(max_bytes=1 << 20).sequence().append(0, huge, huge)


def test_garbage_collection_frees_a_sequence_which_may_outlive_its_cache():
    cache = make_cache()
    seq = cache.sequence()
    seq.append(0, *qkv(10)[1:])
    assert cache.stats().bytes > 0
    seq = cache.sequence()
    assert cache.stats().bytes == 0
    del cache
    gc.collect()
    assert seq.attend(0, *qkv(3)).shape == (3, 1, 64)


def in_fresh_process(*arguments):
    script = Path(__file__).with_name("memory_scenarios.py")
    return json.loads(subprocess.check_output([sys.executable, script, *arguments]))


@linux_only
@pytest.mark.parametrize(
    ("format", "most_bits"), [("int8", 8.75), ("int4", 4.75), ("int3", 3.75), ("int2", 2.75)]
)
def test_a_long_context_takes_the_bits_promised_and_eviction_returns_them(format, most_bits):
    sizes = in_fresh_process("long_context", format, "1")
    assert 8 * sizes["bytes"] / sizes["values"] <= most_bits
    allowance = 8 << 20  # One chunk's exact pages, slabs that are partly used, and the code.
    assert sizes["peak"] <= sizes["bytes"] + allowance
    assert sizes["evicted_bytes"] <= 0.42 * sizes["bytes"]
    assert sizes["evicted_resident"] <= sizes["resident"] - 0.4 * sizes["bytes"]


@linux_only
def test_running_out_of_memory_changes_nothing():
    result = in_fresh_process("exhaustion")
    assert "out of memory" in result["error"]
    assert result["after"] == result["before"]


@linux_only
def test_a_store_in_memory_holds_what_it_reports_after_many_puts():
    sizes = in_fresh_process("growing_prompt")
    assert sizes["resident"] < sizes["bytes"] + (8 << 20)


@linux_only
def test_a_forked_process_goes_on_without_its_parents_threads():
    assert in_fresh_process("forked_worker") == {"exit_code": 0}


@linux_only
@pytest.mark.parametrize("imports", ["tightkv, torch", "torch, tightkv"])
def test_torch_and_tightkv_share_one_openmp_runtime(imports):
    code = f"import {imports}; print(open('/proc/self/maps').read())"
    maps = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert len(set(re.findall(r"\S*/lib[gi]?omp\S*", maps))) == 1
