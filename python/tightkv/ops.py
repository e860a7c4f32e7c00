"""The cache operations of vLLM, InfiniOps, ExecuTorch and Cactus, on arrays that the caller owns.

Arrays are NumPy arrays or CPU torch tensors, used in place. "Floats" are float32, float16 or
bfloat16, converted by value; a finite value that would overflow is refused. Indices are int32 or
int64. Bad arguments raise `ValueError` or `TypeError` before anything is written.
"""

import numbers
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from tightkv import _core
from tightkv._convert import attention_options, optional_whole, real, text, whole

__all__ = [
    "copy_blocks",
    "dequantize_int8",
    "merge_attn_states",
    "paged_attention",
    "quantize_int8",
    "reshape_and_cache_flash",
    "update_cache",
]


def reshape_and_cache_flash(
    key: Any,
    value: Any,
    key_cache: Any,
    value_cache: Any,
    slot_mapping: Any,
    kv_cache_dtype: str = "auto",
    k_scale: Any = None,
    v_scale: Any = None,
) -> None:
    """vLLM's paged write: a token goes to row `slot % page_size` of page `slot // page_size`.

    Args:
        key, value: Floats, `[tokens, heads, dim]`. Rows past the last slot are ignored.
        key_cache, value_cache: `[pages, page_size, heads, dim]`, the last axis dense. The other
            strides make a pool token-major or head-major.
        slot_mapping: `[slots]`. A negative slot is skipped, and of equal slots the last wins.
        kv_cache_dtype: `"auto"` for pools of any floats, or `"float16"` or `"bfloat16"` for pools
            of that type; `"fp8"`, `"fp8_e4m3"` or `"fp8_e5m2"` for pools of uint8 or that type,
            which receive `x / scale`, clamped and rounded.
        k_scale, v_scale: A number, or a float32 array of one or one for each head. Only FP8 uses
            them.
    """
    if not text("kv_cache_dtype", kv_cache_dtype).startswith("fp8"):
        k_scale, v_scale = (1 if scale is None else scale for scale in (k_scale, v_scale))
    _core.reshape_and_cache_flash(
        key,
        value,
        key_cache,
        value_cache,
        _indices(slot_mapping),
        kv_cache_dtype,
        _scales(k_scale),
        _scales(v_scale),
    )


def paged_attention(
    query: Any,
    key_cache: Any,
    value_cache: Any,
    cu_seqlens_q: Any,
    seqused_k: Any,
    block_table: Any,
    kv_cache_dtype: str = "auto",
    k_scale: Any = None,
    v_scale: Any = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sink_logits: Any = None,
    window: int | None = None,
    causal: bool = True,
    return_lse: bool = False,
    out: Any = None,
) -> Any:
    """Attention over the pools of `reshape_and_cache_flash`, which already hold the new tokens.

    Args:
        query: Floats, `[tokens, query heads, dim]`.
        cu_seqlens_q: `[sequences + 1]`: where each sequence's queries start, then `tokens`.
        seqused_k: `[sequences]`: the length of each. Its queries belong to its last tokens.
        block_table: `[sequences, pages]`. Entries that no query sees may hold anything.
        k_scale, v_scale: Those of the write, or `[sequences, heads]`.
        scale, softcap, sink_logits: As for `Sequence.attend`. A `softcap` of 0 is none.
        window: The tokens that a query sees, its own included.
        causal: If false, a query sees all its sequence's tokens.

    Returns:
        The output, of the query's kind and type; with `return_lse`, also the log-sum-exp, as
        float32 `[query heads, tokens]`.
    """
    rows = _shape("query", query)[:2]
    if out is None:
        out = _empty(query, (*rows, *_shape("value_cache", value_cache)[-1:]))
    lse = _empty(query, rows[::-1], "float32") if return_lse else None
    _core.paged_attention(
        query,
        key_cache,
        value_cache,
        _indices(cu_seqlens_q),
        _indices(seqused_k),
        _indices(block_table),
        out,
        text("kv_cache_dtype", kv_cache_dtype),
        _scales(k_scale),
        _scales(v_scale),
        *attention_options(scale, softcap, sink_logits),
        optional_whole("window", window, 64),
        bool(causal),
        lse,
    )
    return (out, lse) if return_lse else out


def merge_attn_states(
    output: Any,
    output_lse: Any,
    prefix_output: Any,
    prefix_lse: Any,
    suffix_output: Any,
    suffix_lse: Any,
    prefill_tokens_with_context: int | None = None,
    output_scale: Any = None,
) -> None:
    """Combines attention over two sets of tokens. A result may replace an input.

    The arguments are in the order of vLLM's C++ operator.

    Args:
        output, prefix_output, suffix_output: Floats, `[tokens, heads, dim]`.
        output_lse, prefix_lse, suffix_lse: float32, `[heads, tokens]`. An infinite one marks an
            empty set. `output_lse` may be None.
        prefill_tokens_with_context: Tokens from this one on copy the suffix.
        output_scale: For an FP8 `output`, which receives `x / output_scale`.
    """
    _core.merge_attn_states(
        output,
        output_lse,
        prefix_output,
        prefix_lse,
        suffix_output,
        suffix_lse,
        optional_whole("prefill_tokens_with_context", prefill_tokens_with_context, 64),
        None if output_scale is None else real("output_scale", output_scale),
    )


def copy_blocks(key_caches: Iterable[Any], value_caches: Iterable[Any], block_mapping: Any) -> None:
    """Copies pages within each layer's pools, for each (source, destination) pair in order."""
    _core.copy_blocks(list(key_caches), list(value_caches), _indices(block_mapping))


def update_cache(value: Any, cache: Any, start_pos: int, indices: Any = None) -> None:
    """ExecuTorch's write. Both arrays are floats, or both have the same type.

    Args:
        value: `[batch, tokens, heads, dim]`.
        cache: `[batch, capacity, heads, dim]`.
        start_pos: The row of the first token.
        indices: `[batch, tokens]`: rows to use instead. The last of equal ones wins.
    """
    _core.update_cache(value, cache, whole("start_pos", start_pos, 64), _indices(indices))


def quantize_int8(
    x: Any, *, group: int | None = None, symmetric: bool = False
) -> tuple[Any, Any, Any]:
    """Rounds finite floats to int8, in groups along the last axis.

    The defaults give ExecuTorch's per-token format, and `group=32, symmetric=True` Cactus's.

    Returns:
        The codes, shaped like `x`; float32 scales, `[..., groups]`; and int8 zero points shaped
        like the scales, or None if `symmetric`.
    """
    shape = _shape("x", x)
    size = _group_size(group, shape)
    per_group = (*shape[:-1], *(-(-dim // max(size, 1)) for dim in shape[-1:]))
    codes, scales = _empty(x, shape, "int8"), _empty(x, per_group, "float32")
    zero_points = None if symmetric else _empty(x, per_group, "int8")
    _core.quantize_int8(x, size, codes, scales, zero_points)
    return codes, scales, zero_points


def dequantize_int8(
    codes: Any, scales: Any, zero_points: Any = None, *, group: int | None = None, out: Any = None
) -> Any:
    """Returns `(codes - zero_points) * scales`: in float32, or in `out`, clamped to its range."""
    shape = _shape("codes", codes)
    if out is None:
        out = _empty(codes, shape, "float32")
    _core.dequantize_int8(codes, _group_size(group, shape), scales, zero_points, out)
    return out


def _group_size(group: int | None, shape: tuple[int, ...]) -> int:
    return max(shape[-1:], default=1) if group is None else whole("group", group)


def _indices(values: Any) -> Any:
    if not isinstance(values, list | tuple):
        return values
    array = np.asarray(values)
    return array if array.size else array.astype(np.int64)


def _scales(values: Any) -> Any:
    plain = isinstance(values, numbers.Real | list | tuple)
    return np.asarray(values, np.float32) if plain else values


def _shape(name: str, array: Any) -> tuple[int, ...]:
    if not isinstance(array, np.ndarray) and not hasattr(array, "new_empty"):
        raise TypeError(
            f"{name} is a {type(array).__name__}; pass a NumPy array or a CPU torch tensor"
        )
    return tuple(array.shape)


def _empty(like: Any, shape: tuple[int, ...], dtype: str | None = None) -> Any:
    """A new array of the same library, and by default of the same type."""
    if isinstance(like, np.ndarray):
        return np.empty(shape, dtype or like.dtype.newbyteorder("="))
    return like.new_empty(shape, dtype=dtype and getattr(sys.modules["torch"], dtype))
