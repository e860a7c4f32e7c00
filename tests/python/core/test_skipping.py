"""`skip_values`. The C++ tests check its arithmetic on every instruction set."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tightkv
from reference import QUANTIZED, error, expected_step, make_cache, qkv


@given(
    format=st.sampled_from(QUANTIZED),
    tokens=st.sampled_from([1, 3, 40]),
    history=st.sampled_from([0, 70, 900, 5000]),
    sharpness=st.sampled_from([1.0, 4.0]),
    window=st.sampled_from([None, 300]),
    keep=st.sampled_from([1.0, 0.5]),
    threads=st.sampled_from([1, 2, 9]),
)
def test_the_softmax_is_whole_and_the_output_near(
    format, tokens, history, sharpness, window, keep, threads
):
    options = {"window": window, "sinks": 4}
    seq = make_cache(format=format, skip_values=True, threads=threads, **options).sequence()
    seq.append(0, *qkv(history)[1:])
    seq.evict(keep)
    q, k, v = qkv(tokens, heads=4, seed=1)
    expected, expected_lse = expected_step(seq, 0, q * sharpness, k, v, **options)
    out, lse = seq.attend(0, q * sharpness, k, v, return_lse=True)
    assert error(out, expected) < 0.02 * sharpness
    assert np.abs(lse - expected_lse).max() < 0.03 * sharpness


def test_a_needle_that_one_head_of_a_group_wants_is_read():
    q, k, v = qkv(6000, heads=4)
    k[:4, 0, 0] = k[3000, 0, 1] = 40
    q[-1, :3, 0] = q[-1, 3, 1] = 5
    seq = make_cache(skip_values=True).sequence()
    seq.append(0, k, v)
    assert error(seq.attend(0, q[-1:])[0, 3], v[3000, 0]) < 0.02


@pytest.mark.parametrize("skips", [False, True])
def test_snapshots_and_stores_do_not_depend_on_it(skips, tmp_path):
    writer, reader = (
        make_cache(format="int4", identity="a", skip_values=x) for x in (skips, not skips)
    )
    seq = writer.sequence()
    seq.append(0, *qkv(500)[1:])
    assert reader.from_bytes(seq.to_bytes()).to_bytes() == seq.to_bytes()
    tightkv.PrefixStore(writer, tmp_path).put(range(500), seq)
    assert tightkv.PrefixStore(reader, tmp_path).get(range(500)).length() > 400
