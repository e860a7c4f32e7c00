"""`paged_attention` and `merge_attn_states`, against float64 attention."""

import ml_dtypes
import numpy as np
import pytest
import torch

from reference import attend_lanes, error, normal, softmax
from tightkv import ops

POOL_TYPES = {
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
    "fp8": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
}


class Batch:
    """Sequences of (queries, length) in shuffled pages. Every slot not in use holds NaN."""

    def __init__(self, sizes, pool="float32", heads=(4, 2), dims=(64, 64), page=16, by_head=False):
        self.sizes, kv_heads = sizes, heads[1]
        width = max(-(-length // page) for _, length in sizes)
        table = np.random.default_rng(0).permutation(len(sizes) * width).reshape(len(sizes), -1)
        fp8 = pool.startswith("fp8")
        scales = [np.linspace(0.02, 0.5, kv_heads, dtype=np.float32), np.float32([0.03])]
        pools = [np.full((table.size, page, kv_heads, d), np.nan, POOL_TYPES[pool]) for d in dims]
        if by_head:
            pools = [cache.swapaxes(1, 2).copy().swapaxes(1, 2) for cache in pools]
        storage = (pool if fp8 else "auto", *scales)
        self.tokens = []
        for i, (_, length) in enumerate(sizes):
            at = np.arange(length)
            pages, rows = table[i, at // page], at % page
            new = [normal([i, side], length, kv_heads, d) for side, d in enumerate(dims)]
            ops.reshape_and_cache_flash(*new, *pools, pages * page + rows, *storage)
            self.tokens.append(
                [
                    cache[pages, rows].astype(np.float64) * (scale[:, None] if fp8 else 1)
                    for cache, scale in zip(pools, scales, strict=True)
                ]
            )
            table[i, -(-length // page) :] = -1
        self.starts = np.cumsum([0] + [queries for queries, _ in sizes], dtype=np.int32)
        self.arguments = {
            "query": normal(9, self.starts[-1], heads[0], dims[0]),
            "key_cache": pools[0],
            "value_cache": pools[1],
            "cu_seqlens_q": self.starts,
            "seqused_k": np.int32([length for _, length in sizes]),
            "block_table": table.astype(np.int32),
            **dict(zip(("kv_cache_dtype", "k_scale", "v_scale"), storage, strict=True)),
        }

    def attend(self, **options):
        return ops.paged_attention(**{**self.arguments, **options})

    def expected(self, **options):
        parts = []
        for q, (k, v) in zip(
            np.split(self.arguments["query"], self.starts[1:-1]), self.tokens, strict=True
        ):
            lanes = [(np.arange(len(k)), k[:, head], v[:, head]) for head in range(k.shape[1])]
            parts += [attend_lanes(q, lanes, len(k), **options)] if len(q) else []
        out, lse = map(np.concatenate, zip(*parts, strict=True))
        return out, lse.T


RAGGED = [(1, 1), (1, 700), (0, 5), (70, 70), (5, 129), (0, 0)]


@pytest.mark.parametrize("pool", POOL_TYPES)
@pytest.mark.parametrize("by_head", [False, True])
def test_ragged_queries_match_the_reference_over_what_is_stored(isa, pool, by_head):
    batch = Batch(RAGGED, pool, by_head=by_head)
    out, lse = batch.attend(return_lse=True)
    expected_out, expected_lse = batch.expected()
    assert error(out, expected_out) < 1e-5
    assert error(lse, expected_lse) < 1e-5


@pytest.mark.parametrize("pool", ["float32", "bfloat16", "fp8"])
@pytest.mark.parametrize(
    ("heads", "dims", "page"),
    [
        ((7, 1), (1, 33), 1),
        ((6, 3), (80, 96), 5),
        ((100, 50), (7, 3), 128),
        ((2, 2), (192, 128), 48),
    ],
)
def test_unusual_shapes(isa, pool, heads, dims, page):
    batch = Batch([(1, 150), (20, 67)], pool, heads, dims, page)
    assert error(batch.attend(), batch.expected()[0]) < 1e-5


def test_one_long_sequence_is_split_over_threads():
    batch = Batch([(1, 9000)], "bfloat16", (8, 2))
    assert error(batch.attend(), batch.expected()[0]) < 1e-5


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.5, "softcap": 2.0},
        {"sink_logits": [0.0, 3.0, -2.0, 9.0]},
        {"window": 1},
        {"window": 40},
    ],
    ids=str,
)
def test_options(isa, options):
    batch = Batch(RAGGED, "fp8")
    assert error(batch.attend(**options), batch.expected(**options)[0]) < 1e-5


def test_vllms_own_spellings_are_accepted():
    batch = Batch(RAGGED, "bfloat16")
    assert np.array_equal(batch.attend(kv_cache_dtype="bfloat16", softcap=0), batch.attend())
    with pytest.raises(ValueError, match="kv_cache_dtype asks for float16"):
        batch.attend(kv_cache_dtype="float16")

    batch = Batch(RAGGED, "fp8")
    k_scale, v_scale = (torch.tensor(batch.arguments[name]) for name in ("k_scale", "v_scale"))
    spelt = {"k_scale": k_scale.expand(len(RAGGED), 2), "v_scale": v_scale.view(1, 1)}
    assert np.array_equal(batch.attend(**spelt), batch.attend())
    with pytest.raises(ValueError, match="k_scale has 2 rows; pass one, or one for each of the 6"):
        batch.attend(k_scale=torch.ones(2, 2))


def test_each_sequence_may_have_scales_of_its_own():
    batch = Batch([(2, 30), (3, 100)], "fp8")
    factors = np.float32([[1], [3]])
    scales = {name: factors * batch.arguments[name] for name in ("k_scale", "v_scale")}
    batch.tokens[1] = [3 * side for side in batch.tokens[1]]
    assert error(batch.attend(**scales), batch.expected()[0]) < 1e-5


def test_pages_that_left_the_window_are_never_read():
    batch = Batch([(3, 100)])
    table = batch.arguments["block_table"]
    batch.arguments["value_cache"][table[0, 4], :14] = np.nan  # Positions 64 to 77.
    table[0, :4] = -1
    assert error(batch.attend(window=20), batch.expected(window=20)[0]) < 1e-5


def test_the_output_has_the_querys_kind_and_type():
    batch = Batch([(2, 30)])
    out, lse = batch.attend(
        query=torch.tensor(batch.arguments["query"]).bfloat16(), return_lse=True
    )
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    assert error(out.float(), batch.expected()[0]) < 0.01


@pytest.mark.parametrize("pool", POOL_TYPES)
@pytest.mark.parametrize("side", ["key_cache", "value_cache"])
def test_nan_in_a_token_that_is_seen_is_an_error(isa, pool, side):
    batch = Batch([(1, 20)], pool)
    batch.arguments[side][batch.arguments["block_table"][0, 0], 3, 0, 5] = np.nan
    with pytest.raises(ValueError, match="is NaN"):
        batch.attend()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_table": [[0, 1], [2, 4]]}, r"block_table\[1, 1\] is 4, but the pools have 4"),
        ({"block_table": [[0, 1]]}, "block_table has shape"),
        ({"seqused_k": [20, 33]}, "takes 3 pages, but block_table has 2"),
        ({"seqused_k": [20, 1]}, r"seqused_k\[1\] is 1 for 2 queries"),
        ({"cu_seqlens_q": [0, 4, 3]}, "falls from 4 to 3"),
        ({"cu_seqlens_q": [0, 1, 2]}, "runs from 0 to 2"),
        ({"query": np.full((3, 4, 64), np.inf, np.float32)}, "infinite"),
        ({"query": normal(0, 3, 3, 64)}, "q has 3 heads"),
        ({"query": normal(0, 3, 256)}, "query has 2 axes"),
        ({"k_scale": None}, "k_scale is missing"),
        ({"v_scale": 0.0}, "v_scale is 0"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "asks for float8_e5m2"),
        ({"window": 0}, "window is 0"),
        ({"window": 4, "causal": False}, "causal is off"),
        ({"softcap": -1.0}, "softcap is -1"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(change, message):
    out = np.full((3, 4, 64), 7, np.float32)
    with pytest.raises(ValueError, match=message):
        Batch([(1, 20), (2, 32)], "fp8").attend(out=out, **change)
    assert (out == 7).all()


def test_a_prefix_and_a_suffix_merge_into_attention_over_both(isa):
    batch = Batch([(6, 70)], dims=(64, 33))
    table = batch.arguments["block_table"]
    prefix = batch.attend(seqused_k=[32], causal=False, return_lse=True)
    suffix = batch.attend(seqused_k=[38], block_table=table[:, 2:], return_lse=True)
    ops.merge_attn_states(*prefix, *prefix, *suffix)
    for merged, expected in zip(prefix, batch.expected(), strict=True):
        assert error(merged, expected) < 1e-5


@pytest.mark.parametrize("empty", [np.inf, -np.inf])
def test_merging_ignores_whatever_an_empty_set_holds(empty):
    a, b = normal(0, 2, 5, 1, 8)
    a_lse, b_lse = np.float32([[[empty, 1, empty, 300, np.nan]], [[2, empty, empty, 0, 4]]])
    expected = np.stack([b[0], a[1], a[2], a[3], b[4]])
    a[0] = b[1] = b[2] = a[4] = np.nan
    out, lse = np.empty_like(a), np.empty_like(a_lse)
    ops.merge_attn_states(out, lse, a, a_lse, b, b_lse, prefill_tokens_with_context=4)
    assert (out == expected).all()
    assert lse.tolist() == [[2, 1, -np.inf, 300, 4]]


def test_merging_into_fp8(isa):
    parts, lses = normal(0, 2, 5, 3, 40, dtype=np.float16), normal(1, 2, 3, 5)
    out = np.empty((5, 3, 40), ml_dtypes.float8_e4m3fn)
    ops.merge_attn_states(out, None, parts[0], lses[0], parts[1], lses[1], output_scale=0.05)
    expected = np.einsum("ths,sthd->thd", softmax(lses.T.astype(np.float64)), parts)
    assert error(out.astype(np.float64) * 0.05, expected) < 2**-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"suffix_lse": np.zeros((5, 3), np.float32)}, r"\[heads, tokens\] is \[3, 5\]"),
        ({"suffix_lse": np.full((3, 5), np.nan, np.float32)}, r"suffix_lse\[0, 0\] is NaN"),
        ({"suffix_output": np.full((5, 3, 8), 1e6, np.float32)}, "overflows float16"),
        ({"prefill_tokens_with_context": 6}, "is 6; use 0 to 5"),
        ({"output_scale": 2.0}, "pass float8_e4m3fn or float8_e5m2"),
    ],
)
def test_merging_refuses_bad_input(change, message):
    out, part, lse = np.full((5, 3, 8), 7, np.float16), normal(0, 5, 3, 8), normal(1, 3, 5)
    with pytest.raises(ValueError, match=message):
        ops.merge_attn_states(
            out, None, part, lse, **{"suffix_output": part, "suffix_lse": lse, **change}
        )
    assert (out == 7).all()
