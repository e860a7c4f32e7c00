"""ExecuTorch's quantized caches, for all three float types, with errors in place of aborts.

They derive from ExecuTorch's own, so its model transformations recognize them. While a model is
being exported they emit only ExecuTorch's operators, so the program needs nothing of tightkv's.
"""

from typing import Any

import torch
from executorch.examples.models.llama import attention
from executorch.examples.models.llama.source_transformation import custom_kv_cache as stock
from torch import Tensor

from tightkv import ops
from tightkv.executorch._step import checked_step

NO_STATIC_RING = (
    "a StaticQuantizedKVCache cannot have a sliding window; use QuantizedKVCache for such a layer"
)


def _in_float32(
    cache: Any, update: Any, input_pos: Tensor, k: Tensor, v: Tensor, indices: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Calls one of ExecuTorch's `update` methods in the only type that it is safe for."""
    if not cache.use_custom_update_cache_op and input_pos.shape[0] == 1:
        input_pos = input_pos + torch.arange(k.shape[2])  # Its plain path needs every position.
    keys, values = update(input_pos, k.float(), v.float(), indices)
    return _like(keys, k), _like(values, v)


def window_of(cache: Any) -> int:
    """0 for a cache that is no ring."""
    if getattr(cache, "sink_size", 0):
        raise ValueError(
            "the cache has attention sinks, which are not supported; use a plain window"
        )
    return int(cache.window_size) if getattr(cache, "is_ring_buffer", False) else 0


def _like(result: Tensor, given: Tensor) -> Tensor:
    """A float32 result in the input's type, which rounding may have carried it just beyond."""
    if result.dtype in (given.dtype, torch.int8):
        return result
    limit = torch.finfo(given.dtype).max
    return result.clamp(-limit, limit).to(given.dtype)


class QuantizedKVCache(stock.QuantizedKVCache):
    """int8 with a scale for each token of each head, symmetric or with a zero point."""

    def __init__(
        self,
        max_batch_size: int,
        max_context_length: int,
        n_heads: int,
        head_dim: int,
        cache_type: stock.QuantizedCacheType = stock.QuantizedCacheType.AffineSymmetric,
        use_custom_update_cache_op: bool = False,
        return_float_values: bool = True,
    ) -> None:
        super().__init__(
            max_batch_size,
            max_context_length,
            n_heads,
            head_dim,
            cache_type,
            use_custom_update_cache_op,
            return_float_values,
        )
        self._symmetric = cache_type == stock.QuantizedCacheType.AffineSymmetric
        if self._symmetric:  # ExecuTorch's quantized attention reads zero points in any case.
            for name in ("k_cache_zero_points", "v_cache_zero_points"):
                self.register_buffer(name, torch.zeros_like(self.k_cache_scales, dtype=torch.int8))

    def update(
        self, input_pos: Tensor, k_val: Tensor, v_val: Tensor, indices: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Stores `[batch, heads, tokens, dim]`, and returns `[batch, heads, capacity, dim]`.

        The results have the input's type, and the new rows in them are exact. Without
        `return_float_values` they are the int8 codes.
        """
        if torch.compiler.is_compiling():
            return _in_float32(self, super().update, input_pos, k_val, v_val, indices)
        step = checked_step(
            self.k_cache, self.use_custom_update_cache_op, input_pos, k_val, v_val, indices
        )
        results = []
        for tokens, codes, scales, zero_points in (
            (step.keys, self.k_cache, self.k_cache_scales, self.k_cache_zero_points),
            (step.values, self.v_cache, self.v_cache_scales, self.v_cache_zero_points),
        ):
            if scales.dtype != torch.float32:  # As after `model.to(dtype)`.
                scales.data = scales.float().clamp_min(torch.finfo(torch.float32).tiny)
            new = ops.quantize_int8(tokens, symmetric=self._symmetric)
            for rows, buffer in zip(new, (codes, scales, zero_points), strict=True):
                if rows is not None:
                    step.write(rows, buffer)
            result = codes
            if self.return_float_values:
                floats = tokens.new_empty(codes.shape)
                ops.dequantize_int8(codes, scales, zero_points, out=floats)
                result = step.write(tokens, floats)
            results.append(result.transpose(1, 2))
        return results[0], results[1]

    @classmethod
    def from_float(
        cls,
        kv_cache: Any,
        cache_type: stock.QuantizedCacheType,
        use_custom_update_cache_op: bool = False,
    ) -> "QuantizedKVCache":
        """An empty cache of the same shape, and with the same sliding window, if any."""
        window = window_of(kv_cache)
        cache: QuantizedKVCache = super().from_float(
            kv_cache, cache_type, use_custom_update_cache_op
        )
        return QuantizedRing(cache, window) if window else cache

    def _quantize(self, value: Tensor) -> Any:
        """What `ops.quantize_int8` does, in operators that can be exported."""
        if not self._symmetric:
            return super()._quantize(value)
        scales = (value.abs().amax(-1, keepdim=True) / 127).clamp_min(1e-10)
        codes = (value * scales.reciprocal()).round().to(torch.int8)
        return codes, scales, torch.zeros_like(scales)


class QuantizedRing(QuantizedKVCache):
    """Of a sliding window. Like ExecuTorch's rings, it has rows for two windows."""

    is_ring_buffer = True

    def __init__(self, like: QuantizedKVCache, window: int) -> None:
        batch, _, heads, dim = like.k_cache.shape
        options = like.cache_type, like.use_custom_update_cache_op, like.return_float_values
        super().__init__(batch, 2 * window, heads, dim, *options)
        self.window_size = window
        self.cache_positions_manager = attention.CachePositionsManager(2 * window)

    create_causal_mask_for_ring_buffer = attention.RingKVCache.create_causal_mask_for_ring_buffer

    def update(
        self, input_pos: Tensor, k_val: Tensor, v_val: Tensor, indices: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        batch, _, tokens, _ = k_val.shape
        capacity = self.max_context_length
        if indices is not None:
            raise ValueError("a sliding window chooses its own rows; pass no indices")
        if not torch.compiler.is_compiling():
            room = capacity - min(int(input_pos[0]), self.window_size - 1)
            if input_pos[0] < 0 or tokens > room:
                raise ValueError(
                    f"{tokens} tokens at position {int(input_pos[0])} do not fit beside the window "
                    f"of {self.window_size}; pass at most {room}, at a position of 0 or more"
                )
        rows = (input_pos[0] + torch.arange(tokens)) % capacity
        if self.use_custom_update_cache_op:
            result = super().update(
                torch.zeros_like(input_pos), k_val, v_val, rows.repeat(batch, 1)
            )
        else:
            result = super().update(rows, k_val, v_val)
        self.cache_positions_manager.calculate_positions_and_update_indices(input_pos, tokens)
        return result


class StaticQuantizedKVCache(stock.StaticQuantizedKVCache):
    """int8 with fixed scales: the one given, or those that calibration finds."""

    @classmethod
    def from_float(cls, kv_cache: Any, *arguments: Any, **keywords: Any) -> Any:
        """An empty cache of the same shape. The other arguments are those of ExecuTorch's."""
        if window_of(kv_cache):
            raise ValueError(NO_STATIC_RING)
        return super().from_float(kv_cache, *arguments, **keywords)

    def enable_calibration(self) -> None:
        # A 16-bit record could overflow on input of another type.
        for record in (self.k_observed_max, self.v_observed_max):
            record.data = record.float()
        super().enable_calibration()

    def update(
        self, input_pos: Tensor, k_val: Tensor, v_val: Tensor, indices: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """As `QuantizedKVCache.update`."""
        if not torch.compiler.is_compiling():
            rows = checked_step(
                self.k_cache, self.use_custom_update_cache_op, input_pos, k_val, v_val, indices
            ).rows
            input_pos = rows[0] if indices is None else input_pos
        return _in_float32(self, super().update, input_pos, k_val, v_val, indices)

    def _update_cache(
        self, value: Tensor, cache: Tensor, input_pos: Tensor, indices: Tensor | None = None
    ) -> None:
        if torch.compiler.is_compiling():
            super()._update_cache(value, cache, input_pos, indices)
        else:
            rows = input_pos.expand(value.shape[:2]) if indices is None else indices
            ops.update_cache(value, cache, 0, rows)
