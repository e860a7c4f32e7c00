"""Swaps tightkv's append-and-attend into ExecuTorch's Llama model."""

from typing import Any

import torch
from executorch.examples.models.llama.attention import AttentionMHA
from torch import Tensor, nn

import tightkv
from tightkv._core import DEFAULT_FORMAT, DEFAULT_RECENT
from tightkv.executorch import _operator  # noqa: F401  (Defines torch.ops.tightkv.attend.)
from tightkv.executorch._caches import window_of


def replace_attention(
    model: nn.Module, *, format: str = DEFAULT_FORMAT, recent: int = DEFAULT_RECENT
) -> nn.Module:
    """Replaces the cache and the attention of every layer, in place, and returns the model.

    The model then runs eagerly, and exports to a program that needs tightkv's kernel library. A
    call at position 0 starts afresh, and one at an earlier position than the next rolls back.
    `format` and `recent` are those of `tightkv.Cache`.
    """
    layers = [module for module in model.modules() if isinstance(module, AttentionMHA)]
    if not layers:
        raise ValueError("the model has no AttentionMHA layer; pass ExecuTorch's Llama model")
    tightkv.Cache(layers=1, kv_heads=1, head_dim=1, format=format, recent=recent)  # Checks them.
    windows = [_window_of(layer) for layer in layers]
    for layer, window in zip(layers, windows, strict=True):
        layer.SDPA = AppendAndAttend(format, recent)
        set_window(layer, window)
    return model


def set_window(layer: Any, window: int) -> None:
    """Of a layer whose attention has been replaced. 0 is none."""
    layer.kv_cache = _NoCache(window)
    layer.SDPA.window = window


def _window_of(layer: Any) -> int:
    name = f"layer {layer.layer_id}"
    if not layer.use_kv_cache:
        raise ValueError(f"{name} has no cache; build the model with use_kv_cache=True")
    if layer.num_kv_shared_layers:
        raise ValueError(f"{name} is of a model whose layers share KV, which is not supported")
    # ExecuTorch's own quantized caches drop a ring, and then only the mask has the window.
    return window_of(layer.kv_cache) or (int(layer.mask[-1].sum()) if layer.is_sliding else 0)


class _NoCache(nn.Module):
    """Hands the new tokens on to the attention, which stores them."""

    is_ring_buffer = True  # The layer then leaves the mask to its cache, and we need none.

    def __init__(self, window: int) -> None:
        super().__init__()
        self.window_size = window

    def update(self, input_pos: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return k, v

    def create_causal_mask_for_ring_buffer(self, start_pos: int, tokens: int) -> None:
        return None


class AppendAndAttend(nn.Module):
    def __init__(self, format: str, recent: int) -> None:
        super().__init__()
        self.format, self.recent, self.window = format, recent, 0
        self.register_buffer("state", torch.zeros(1, dtype=torch.int64), persistent=False)

    def forward(
        self,
        input_pos: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        batch: int,
        tokens: int,
        mask: None,
    ) -> Tensor:
        """`q`, `k` and `v` are [batch, heads, tokens, dim]."""
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        options = self.format, self.recent, self.window
        out: Tensor = torch.ops.tightkv.attend(q, k, v, input_pos, self.state, *options)
        return out.flatten(2)
