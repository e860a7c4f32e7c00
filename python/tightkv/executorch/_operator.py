"""`torch.ops.tightkv.attend`: its schema, and its eager kernel.

The kernel for ExecuTorch's runtime is integrations/executorch/attend.cpp. Both keep a layer's
tokens outside the program, and find them by its `state` buffer.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

import tightkv
from tightkv._core import POLICY_OF_KEYS

# `q`, `k` and `v` are [batch, tokens, heads, dim]; a `window` of 0 is none.
_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor input_pos, Tensor(a!) state,"
    " str format, int recent, int window"
)
_library = torch.library.Library("tightkv", "DEF")
_library.define(f"attend({_ARGUMENTS}) -> Tensor")
_library.define(f"attend.out({_ARGUMENTS}, *, Tensor(b!) out) -> Tensor(b!)")


@dataclass
class _Layer:
    cache: tightkv.Cache
    rows: list[tightkv.Sequence]


_layers = WeakIdKeyDictionary()


def _new_layer(k: Tensor, format: str, recent: int, window: int) -> _Layer:
    cache = tightkv.Cache(
        layers=1,
        kv_heads=k.shape[2],
        head_dim=k.shape[3],
        format=format,
        dtype=_exact_dtype(k.dtype, format),
        recent=recent,
        window=window or None,
        policy=POLICY_OF_KEYS,  # Nothing is evicted, and it tracks nothing.
    )
    return _Layer(cache, [cache.sequence() for _ in range(len(k))])


def _exact_dtype(dtype: torch.dtype, format: str) -> str:
    """The model's own type, but float16 beside the compressed pages of a float32 model."""
    halve = dtype == torch.float32 and format != "exact"
    return "float16" if halve else str(dtype).removeprefix("torch.")


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    input_pos: Tensor,
    state: Tensor,
    format: str,
    recent: int,
    window: int,
) -> Tensor:
    start = int(input_pos[0])
    layer = _layers.get(state) if start else _new_layer(k, format, recent, window)
    seen = layer.rows[0].length() if layer else 0
    if layer is None or not 0 <= start <= seen:
        raise ValueError(
            f"input_pos is {start}, but the layer has seen {seen} tokens; use 0 to {seen}"
        )
    rows = layer.rows
    if start < seen:  # Forks, so that a call that fails changes nothing.
        rows = [row.fork() for row in rows]
        for row in rows:
            row.truncate(start)
    queries, keys, values = (tensor.flatten(0, 1) for tensor in (q, k, v))
    out = layer.cache.attend(0, rows, queries, keys, values, [q.shape[1]] * len(q))
    _layers[state] = _Layer(layer.cache, rows)
    return out.view(q.shape)


def _attend_shape(q: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape)


_library.impl("attend", _attend, "CPU")
torch.library.register_fake("tightkv::attend", _attend_shape, lib=_library)
