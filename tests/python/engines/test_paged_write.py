"""`reshape_and_cache_flash` and `copy_blocks`, against torch's own indexing and rounding."""

import ml_dtypes
import numpy as np
import pytest
import torch

from tightkv import ops

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
FP8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
PAGES, PAGE, HEADS, DIM = 6, 8, 3, 40


def tokens(count, dtype=torch.float32, heads=HEADS, dim=DIM, seed=0):
    return torch.randn(count, heads, dim, generator=torch.Generator().manual_seed(seed)).to(dtype)


def pool(dtype, head_major=False, shape=(PAGES, PAGE, HEADS, DIM)):
    full = torch.full(shape, 7, dtype=dtype)
    return full.transpose(1, 2).contiguous().transpose(1, 2) if head_major else full


def assigned(cache, rows, slots):
    result = cache.clone()
    for row, slot in zip(rows, slots.tolist(), strict=False):
        if slot >= 0:
            result[divmod(slot, cache.shape[1])] = row
    return result


def fp8_bytes(x, scale, name):
    limit = torch.finfo(FP8[name]).max
    return (x.float() / scale).clamp(-limit, limit).to(FP8[name]).view(torch.uint8)


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("target", FLOATS)
def test_each_array_has_its_own_strides_and_type(isa, source, target):
    key = tokens(7, source, heads=3 * HEADS)[:, HEADS : 2 * HEADS]
    value = tokens(7, source, dim=2 * DIM, seed=1)[..., ::2]
    key_cache, value_cache = pool(target), pool(target, head_major=True)
    slots = torch.tensor([47, -1, 0, 9, -5, 8])  # The seventh token is padding.
    expected = assigned(key_cache, key, slots), assigned(value_cache, value, slots)
    ops.reshape_and_cache_flash(key, value, key_cache, value_cache, slots, "auto", 0.5, 3.0)
    assert torch.equal(key_cache, expected[0])
    assert torch.equal(value_cache, expected[1])


@pytest.mark.parametrize("name", FP8)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_fp8_bytes_equal_torchs_for_every_16_bit_value(isa, name, dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(-1, 4, 64)
    key_cache, value_cache = torch.zeros(2, 16, 16, 4, 64, dtype=torch.uint8)
    per_head = torch.tensor([0.37, 1e-3, 2.0, 911.0])
    ops.reshape_and_cache_flash(
        every, every, key_cache, value_cache, torch.arange(256), name, torch.tensor(1.0), per_head
    )
    for cache, scale in ((key_cache, 1.0), (value_cache, per_head[:, None])):
        stored, nan = cache.view(every.shape), every.isnan()
        assert torch.equal(stored[~nan], fp8_bytes(every, scale, name)[~nan])
        assert stored.view(FP8[name]).float()[nan].isnan().all()


@pytest.mark.parametrize("dim", [1, 33, 100])
def test_fp8_rows_of_any_length_stay_within_their_slot(isa, dim):
    key = tokens(3, dim=dim) * 100
    pools = [pool(torch.uint8, major, (2, 4, HEADS, dim)) for major in (False, True)]
    slots = torch.tensor([5, 0, 2], dtype=torch.int32)
    expected = assigned(pools[0], fp8_bytes(key, 0.25, "fp8"), slots)
    typed = pools[1].view(torch.float8_e4m3fn)
    ops.reshape_and_cache_flash(key, key, pools[0], typed, slots, "fp8", 0.25, [0.25])
    assert all(torch.equal(cache, expected) for cache in pools)


def test_the_last_of_equal_slots_wins_on_threads_too():
    key = tokens(2000)
    slots = torch.randint(PAGES * PAGE, (2000,), generator=torch.Generator().manual_seed(0))
    key_cache, value_cache = torch.zeros(PAGES, 2, PAGE, HEADS, DIM).unbind(1)
    expected = assigned(key_cache, key, slots)
    ops.reshape_and_cache_flash(key, -key, key_cache, value_cache, slots)
    assert torch.equal(key_cache, expected)
    assert torch.equal(value_cache, -expected)


def test_numpy_arrays_and_lists_work():
    key = tokens(2).numpy().astype(ml_dtypes.bfloat16)
    pools = np.zeros((2, PAGES, PAGE, HEADS, DIM), ml_dtypes.float8_e5m2)
    ops.reshape_and_cache_flash(key, key, *pools, [9, 1], "fp8_e5m2", 1, 1)
    assert (pools[:, 1, 1] == key[0].astype(np.float32).astype(pools.dtype)).all()


def test_offsets_past_32_bits_address_their_own_bytes():
    pools = np.zeros((2**16 + 1, 2, 64, 4, 128), np.uint8)  # 4 GiB, mapped lazily.
    key = np.ones((1, 4, 128), np.float32)
    ops.reshape_and_cache_flash(key, -key, pools[:, 0], pools[:, 1], [2**22 + 3], "fp8", 1, 1)
    assert (pools[-1, 0, 3] == 0x38).all()
    assert (pools[-1, 1, 3] == 0xB8).all()
    assert not pools[0].any()


FP8_POOLS = {
    "key_cache": pool(torch.uint8),
    "value_cache": pool(torch.uint8),
    "kv_cache_dtype": "fp8",
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"slot_mapping": [0, 48]}, r"slot_mapping\[1\] is 48, but the pools have 48 slots"),
        ({"slot_mapping": [0, 1, 2]}, "key has 2 tokens, but slot_mapping has 3"),
        ({"slot_mapping": torch.zeros(2)}, "slot_mapping has dtype float32"),
        ({"slot_mapping": [[0, 1]]}, "slot_mapping has 2 axes"),
        ({"value": tokens(2)[0]}, "value has 2 axes"),
        ({"value": tokens(2, heads=2)}, r"value has shape \[2, 2, 40\].* is \[any, 3, 40\]"),
        ({"value": tokens(2).double()}, "value has dtype torch.float64"),
        ({"value": tokens(2).int()}, "value has dtype int32"),
        ({"value": tokens(2) * 1e6}, "value holds .* which overflows float16"),
        ({"value": None}, "value is a NoneType"),
        ({"value_cache": pool(torch.half)[:1].expand(PAGES, -1, -1, -1)}, "share memory"),
        ({"value_cache": pool(torch.half)[1:]}, "value_cache has shape"),
        ({"value_cache": pool(torch.half, shape=(PAGES, PAGE, DIM, HEADS)).mT}, "last stride is 1"),
        ({"value_cache": pool(torch.uint8)}, "name its FP8 type"),
        ({"kv_cache_dtype": "int8"}, 'unknown kv_cache_dtype "int8"; use one of auto, fp8'),
        ({"kv_cache_dtype": "fp8"}, "key_cache has dtype float16"),
        ({"v_scale": torch.ones(2)}, "v_scale has 2 values"),
        ({**FP8_POOLS, "v_scale": [1, 1, 0]}, "v_scale is 0"),
        ({**FP8_POOLS, "v_scale": -1.0}, "v_scale is -1"),
        ({**FP8_POOLS, "v_scale": float("nan")}, "v_scale is nan"),
        ({**FP8_POOLS, "v_scale": None}, "v_scale is a NoneType"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(change, message):
    arguments = {
        "key": tokens(2),
        "value": tokens(2),
        "key_cache": pool(torch.half),
        "value_cache": pool(torch.half),
        "slot_mapping": [0, 1],
        "k_scale": 1.0,
        "v_scale": 1.0,
        **change,
    }
    with pytest.raises((ValueError, TypeError), match=message):
        ops.reshape_and_cache_flash(**arguments)
    assert (arguments["key_cache"] == 7).all()
    assert (arguments["value_cache"] == 7).all()


def test_copy_blocks_applies_its_pairs_in_order_to_every_pool():
    numbered = torch.arange(PAGES * PAGE * HEADS * DIM).view(PAGES, PAGE, HEADS, DIM) % 251
    keys = [pool(torch.half).copy_(numbered), pool(torch.uint8, True).copy_(numbered)]
    values = [numbered.float()[:, ::2], numbered.bfloat16()[:, :, 1:]]
    expected = [cache[[1, 0, 2, 3, 0, 0]] for cache in keys + values]
    pairs = [(0, 4), (4, 5), (1, 0), (5, 1), (2, 2)]
    ops.copy_blocks([*keys, keys[0]], [*values, values[0]], pairs)  # A layer shares the first's.
    assert all(map(torch.equal, keys + values, expected))


@pytest.mark.parametrize(
    ("pairs", "layers", "message"),
    [
        ([(0, 1), (0, 5)], 1, r"block_mapping\[1, 1\] is 5, but value_caches\[0\] has 5 pages"),
        ([(-1, 1)], 1, "is -1"),
        ([0, 1], 1, "block_mapping has 1 axes"),
        ([(0, 1)], 2, "1 key_caches but 2 value_caches"),
    ],
)
def test_copy_blocks_refuses_bad_input_before_copying(pairs, layers, message):
    key_cache = torch.randn(PAGES, PAGE, HEADS, DIM)
    before = key_cache.clone()
    with pytest.raises(ValueError, match=message):
        ops.copy_blocks([key_cache], [pool(torch.half)[1:]] * layers, pairs)
    assert torch.equal(key_cache, before)


@pytest.mark.parametrize(("name", "dtype"), [("float16", torch.float16), ("fp8", torch.uint8)])
def test_vllms_names_and_shapes_of_scales_are_accepted(name, dtype):
    tokens, pools = torch.randn(2, 3, 2, 8), torch.zeros(2, 2, 1, 4, 2, 8, dtype=dtype)
    scales = torch.tensor([[0.5]]), torch.tensor([[0.25, 2]])
    plain = name if name == "fp8" else "auto"
    ops.reshape_and_cache_flash(*tokens, *pools[0], [0, 1, 3], name, *scales)
    ops.reshape_and_cache_flash(*tokens, *pools[1], [0, 1, 3], plain, 0.5, [0.25, 2])
    assert pools[0].any()
    assert torch.equal(*pools)
