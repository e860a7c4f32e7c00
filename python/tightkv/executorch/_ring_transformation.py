"""Teaches ExecuTorch's `replace_kv_cache_with_ring_kv_cache` about tightkv's layers.

It has no hook. Left alone, it would put its own class in place of ours, or silently do nothing.
"""

from typing import Any

from executorch.examples.models.llama.source_transformation import custom_kv_cache as stock

from tightkv.executorch._attention import AppendAndAttend, set_window
from tightkv.executorch._caches import (
    NO_STATIC_RING,
    QuantizedKVCache,
    QuantizedRing,
    StaticQuantizedKVCache,
)

_for_its_own_layers = stock._replace_kv_cache_with_ring_kv_cache


def _give_window(attention: Any, layer_size: int) -> None:
    cache = getattr(attention, "kv_cache", None)
    if isinstance(getattr(attention, "SDPA", None), AppendAndAttend):
        set_window(attention, layer_size)
    elif isinstance(cache, QuantizedKVCache):
        attention.kv_cache = QuantizedRing(cache, layer_size)
    elif isinstance(cache, StaticQuantizedKVCache):
        raise ValueError(NO_STATIC_RING)
    else:
        _for_its_own_layers(attention, layer_size)


stock._replace_kv_cache_with_ring_kv_cache = _give_window
