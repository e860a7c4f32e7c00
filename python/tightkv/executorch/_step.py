"""The arguments of a cache's `update`, checked before anything is written."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tightkv import ops

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Step:
    keys: Tensor  # [batch, tokens, heads, dim], the order of the caches' storage.
    values: Tensor
    rows: Tensor  # [batch, tokens]: where each token goes.

    def write(self, tokens: Tensor, cache: Tensor) -> Tensor:
        ops.update_cache(tokens, cache, 0, self.rows)
        return cache


def checked_step(
    cache: Tensor, custom_op: bool, input_pos: Tensor, k: Tensor, v: Tensor, indices: Tensor | None
) -> Step:
    """`cache` is [batch, capacity, heads, dim], and `k` and `v` [batch, heads, tokens, dim]."""
    batch, capacity, heads, dim = cache.shape
    tokens = k.shape[2] if k.ndim == 4 else 0
    for name, tensor in (("k_val", k), ("v_val", v)):
        if tensor.shape != (batch, heads, tokens, dim):
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}; pass [batch, heads, tokens, dim], which is"
                f" [{batch}, {heads}, {tokens or 'any'}, {dim}]"
            )
        if tensor.dtype not in _FLOATS:
            raise TypeError(f"{name} has dtype {tensor.dtype}; pass float32, float16 or bfloat16")
        if not tensor.isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity; check the model, which may overflow")

    if indices is None:
        name, rows = "input_pos", _positions(input_pos, tokens, custom_op).expand(batch, tokens)
    elif not custom_op:
        raise ValueError("indices need use_custom_update_cache_op=True; or list rows in input_pos")
    elif indices.shape != (batch, tokens):
        raise ValueError(f"indices has shape {list(indices.shape)}; pass [{batch}, {tokens}]")
    else:
        name, rows = "indices", indices
    if rows.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has dtype {rows.dtype}; pass int64")
    outside = rows[(rows < 0) | (rows >= capacity)]
    if len(outside):
        raise ValueError(
            f"{name} puts a token in row {outside[0].item()}; use rows 0 to {capacity - 1}, or a"
            " longer max_context_length"
        )
    return Step(k.transpose(1, 2), v.transpose(1, 2), rows)


def _positions(input_pos: Tensor, tokens: int, custom_op: bool) -> Tensor:
    """The custom operator's path reads only the first position; the plain one reads them all."""
    if input_pos.ndim == 1 and len(input_pos) == tokens and not custom_op:
        return input_pos
    if input_pos.ndim == 1 and (len(input_pos) == 1 or (custom_op and len(input_pos) > 1)):
        return input_pos[0] + torch.arange(tokens)
    raise ValueError(
        f"input_pos has shape {list(input_pos.shape)}; pass the first position, or all {tokens}"
    )
