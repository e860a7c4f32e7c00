"""The replacement caches, against ExecuTorch's own classes."""

import inspect

import pytest
import torch

pytest.importorskip("executorch", reason="ExecuTorch is not installed; .ci/engines runs these")

from executorch.examples.models.llama.attention import KVCache
from executorch.examples.models.llama.source_transformation import custom_kv_cache as stock
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401

from reference import error, normal
from tightkv.executorch import QuantizedCacheType, QuantizedKVCache, StaticQuantizedKVCache

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
SYMMETRIC, ASYMMETRIC = QuantizedCacheType.AffineSymmetric, QuantizedCacheType.AffineAsymmetric
SHAPE = BATCH, CAPACITY, HEADS, DIM = 2, 12, 3, 40
custom_or_plain = pytest.mark.parametrize("custom", [False, True], ids=["plain", "custom_op"])


def steps(dtype=torch.float32):
    """A prefill, two decoding steps, and a restart."""
    for seed, (start, tokens) in enumerate([(0, 6), (6, 1), (7, 1), (0, 8)]):
        k, v = torch.tensor(normal(seed, 2, BATCH, HEADS, tokens, DIM)).to(dtype)
        yield torch.arange(start, start + tokens), k, v


def assert_identical(ours, theirs, *arguments):
    for mine, other in zip(ours.update(*arguments), theirs.update(*arguments), strict=True):
        torch.testing.assert_close(mine, other, rtol=0, atol=0)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def assert_follows_the_float_cache(ours, dtype):
    theirs = KVCache(*SHAPE, False, dtype)
    for positions, k, v in steps(dtype):
        results = ours.update(positions, k, v), theirs.update(positions, k, v), (k, v)
        for mine, exact, new in zip(*results, strict=True):
            assert mine.dtype == dtype
            assert torch.equal(mine[:, :, positions], new)
            written = slice(positions[-1] + 1)
            assert error(mine[:, :, written].float(), exact[:, :, written].float()) < 0.012


def test_the_constructor_is_executorchs():
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(cache).parameters.values()]
        for cache in (QuantizedKVCache, stock.QuantizedKVCache)
    )
    assert ours == theirs


@custom_or_plain
@pytest.mark.parametrize("floats", [False, True])
def test_float32_gives_the_bits_of_executorchs_cache(isa, custom, floats):
    ours, theirs = (
        cache(*SHAPE, ASYMMETRIC, custom, floats)
        for cache in (QuantizedKVCache, stock.QuantizedKVCache)
    )
    for step in steps():
        assert_identical(ours, theirs, *step)


def test_indices_place_the_tokens():
    _, k, v = next(steps())
    indices = torch.tensor([[11, 0, 5, 3, 2, 7], [1, 2, 3, 9, 8, 7]])
    for ours, theirs, options in [
        (QuantizedKVCache, stock.QuantizedKVCache, (ASYMMETRIC, True)),
        (StaticQuantizedKVCache, stock.StaticQuantizedKVCache, ()),
    ]:
        caches = ours(*SHAPE, *options), theirs(*SHAPE, *options)
        assert_identical(*caches, torch.tensor([0]), k, v, indices)


@custom_or_plain
@pytest.mark.parametrize("cache_type", [SYMMETRIC, ASYMMETRIC])
@pytest.mark.parametrize("dtype", FLOATS)
def test_every_type_follows_the_float_cache(custom, cache_type, dtype):
    ours = QuantizedKVCache.from_float(stock.CustomKVCache(*SHAPE, dtype), cache_type, custom)
    assert type(ours) is QuantizedKVCache
    assert_follows_the_float_cache(ours.to(dtype), dtype)


@custom_or_plain
@pytest.mark.parametrize("per_channel", [False, True])
def test_the_static_cache_gives_executorchs_bits_before_and_after_calibration(custom, per_channel):
    caches = torch.nn.ModuleList(
        cache(*SHAPE, 0.02, custom, use_per_channel=per_channel)
        for cache in (StaticQuantizedKVCache, stock.StaticQuantizedKVCache)
    )
    for change in (
        len,
        stock.enable_static_kv_cache_calibration,
        stock.finalize_static_kv_cache_calibration,
    ):
        change(caches)
        for step in steps():
            assert_identical(*caches, *step)


@custom_or_plain
@pytest.mark.parametrize("built_for", FLOATS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_a_calibrated_cache_follows_the_float_cache_in_every_type(custom, built_for, dtype):
    ours = StaticQuantizedKVCache.from_float(KVCache(*SHAPE, False, built_for), 1.0, custom)
    ours.enable_calibration()
    assert_follows_the_float_cache(ours, dtype)
    ours.finalize_calibration()
    assert_follows_the_float_cache(ours, dtype)


@pytest.mark.parametrize("cache", [QuantizedKVCache, StaticQuantizedKVCache])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_pos": torch.tensor([11])}, "input_pos puts a token in row 12"),
        ({"input_pos": torch.tensor([-1])}, "in row -1"),
        ({"input_pos": torch.tensor([0.0])}, "input_pos has dtype"),
        ({"indices": torch.tensor([[0, 1], [2, 12]])}, "indices puts a token in row 12"),
        ({"indices": torch.tensor([[0, 1]])}, r"indices has shape \[1, 2\]"),
        ({"v_val": torch.ones(BATCH, 2, HEADS, DIM)}, "v_val has shape"),
        ({"v_val": torch.ones(BATCH, HEADS, 2, DIM).double()}, "v_val has dtype"),
        ({"v_val": torch.ones(BATCH, HEADS, 2, DIM) / 0}, "v_val holds NaN or infinity"),
    ],
)
def test_bad_input_raises_before_anything_is_written(cache, change, message):
    ours = cache(*SHAPE, use_custom_update_cache_op=True)
    ones = torch.ones(BATCH, HEADS, 2, DIM)
    with pytest.raises((ValueError, TypeError), match=message):
        ours.update(**{"input_pos": torch.tensor([0]), "k_val": ones, "v_val": ones, **change})
    assert not ours.k_cache.any()
