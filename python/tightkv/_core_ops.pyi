# The part of `_core` that python/bindings/ops.cpp defines.
from typing import Any

import numpy as np
from numpy.typing import NDArray

def reshape_and_cache_flash(
    key: Any,
    value: Any,
    key_cache: Any,
    value_cache: Any,
    slot_mapping: Any,
    kv_cache_dtype: str,
    k_scale: Any,
    v_scale: Any,
    /,
) -> None: ...
def paged_attention(
    query: Any,
    key_cache: Any,
    value_cache: Any,
    cu_seqlens_q: Any,
    seqused_k: Any,
    block_table: Any,
    out: Any,
    kv_cache_dtype: str,
    k_scale: Any,
    v_scale: Any,
    scale: float | None,
    softcap: float | None,
    sink_logits: NDArray[np.float32] | None,
    window: int | None,
    causal: bool,
    lse: Any,
    /,
) -> None: ...
def merge_attn_states(
    output: Any,
    output_lse: Any,
    prefix_output: Any,
    prefix_lse: Any,
    suffix_output: Any,
    suffix_lse: Any,
    prefill_tokens_with_context: int | None,
    output_scale: float | None,
    /,
) -> None: ...
def copy_blocks(key_caches: list[Any], value_caches: list[Any], block_mapping: Any, /) -> None: ...
def update_cache(value: Any, cache: Any, start_pos: int, indices: Any, /) -> None: ...
def quantize_int8(x: Any, group: int, codes: Any, scales: Any, zero_points: Any, /) -> None: ...
def dequantize_int8(codes: Any, group: int, scales: Any, zero_points: Any, out: Any, /) -> None: ...
