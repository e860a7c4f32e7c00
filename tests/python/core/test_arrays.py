import subprocess
import sys

import numpy as np
import pytest
import torch

from reference import attention, contents, error, make_cache, normal, qkv


def views(tokens, heads, dim):
    unaligned = np.zeros((tokens, heads, dim), [("pad", "u1"), ("value", "f4")])["value"]
    unaligned[:] = normal(0, tokens, heads, dim)
    return {
        "transposed": normal(1, dim, heads, tokens).transpose(2, 1, 0),
        "fused": normal(2, tokens, 3, heads, dim)[:, 1],
        "reversed": normal(3, tokens, heads, dim)[::-1, ::-1, ::-1],
        "broadcast": np.broadcast_to(normal(4, tokens, 1, 1), (tokens, heads, dim)),
        "unaligned": unaligned,
        "byte-swapped": normal(5, tokens, heads, dim).astype(">f4"),
        "torch": torch.from_numpy(normal(6, heads, tokens, dim)).bfloat16().transpose(0, 1),
        "negated": torch.from_numpy(normal(7, tokens, heads, dim) * 1j).conj().imag,
    }


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("name", list(views(1, 1, 1)))
def test_any_strides_give_the_bits_of_a_contiguous_copy(name):
    view = views(270, 2, 40)[name]
    copy = (
        view.resolve_neg().contiguous()
        if torch.is_tensor(view)
        else np.array(view, "f4", order="C")
    )
    results = []
    for x in (view, copy):
        seq = make_cache(kv_heads=2, head_dim=40, format="int4").sequence()
        results.append((seq.attend(0, x, x, x).tolist(), contents(seq, heads=2)))
    assert results[0] == results[1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_output_has_the_kind_and_type_of_the_query(dtype):
    q, k, v = qkv(5, 2, value_dim=24)
    query = torch.from_numpy(q).to(dtype).requires_grad_()
    out, lse = make_cache(value_dim=24).sequence().attend(0, query, k, v, return_lse=True)
    assert (out.dtype, lse.dtype, lse.shape) == (dtype, torch.float32, (5, 2))
    assert error(out.float(), attention(q, k, v)) < 0.01


@pytest.mark.parametrize("max_bytes", [None, 1 << 30])
def test_out_may_be_strided_or_the_queries_themselves(max_bytes):
    q, k, v = qkv(300, 2)
    cache = make_cache(max_bytes=max_bytes)
    expected = cache.sequence().attend(0, q, k, v)
    strided = np.empty((64, 2, 300), np.float32).transpose(2, 1, 0)
    for out in (strided, q[::-1]):
        assert cache.sequence().attend(0, q, k, v, out=out) is out
        assert np.array_equal(out, expected)


def test_offsets_past_32_bits_address_their_own_bytes(tmp_path):
    stride = 2**31 + 64
    buffer = np.memmap(tmp_path / "sparse", np.float16, "w+", shape=2 * stride + 64)
    tokens = np.lib.stride_tricks.as_strided(buffer, (3, 1, 64), (2 * stride, 0, 2))
    tokens[:] = np.float16([1, 2, 3])[:, None, None]
    seq = make_cache().sequence()
    seq.append(0, tokens, tokens)
    assert seq.read(0, 0)[2][:, 63].tolist() == [1, 2, 3]
    seq.attend(0, np.zeros((3, 1, 64), np.float16), out=tokens)
    assert buffer[::stride].tolist() == [1, 1.5, 2]


def test_zero_tokens_is_no_error():
    cache = make_cache()
    seq = cache.sequence()
    q, k, v = qkv(0, 2)
    seq.append(0, k, v)
    assert seq.attend(0, q, k, v).shape == seq.attend(0, q).shape == (0, 2, 64)
    assert cache.attend(0, [], torch.from_numpy(q), k, v, [], return_lse=True)[1].shape == (0, 2)
    assert [array.shape for array in seq.read(0, 0)] == [(0,), (0, 64), (0, 64)]
    assert (seq.length(), cache.stats().bytes) == (0, 0)


def test_importing_needs_only_numpy():
    code = "import sys, tightkv; sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
