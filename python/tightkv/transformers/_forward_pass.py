"""One forward pass: turns each layer's padded tensors into a call to the core."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

import tightkv
from tightkv.transformers._tokens import PADDING, Tokens


@dataclass(slots=True)
class AttentionCall:
    """What one layer asks for. The tensors are [rows, heads, new tokens, dim]."""

    layer: int
    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    scale: float | None
    softcap: float | None
    sink_logits: torch.Tensor | None

    def first(self, tokens: int) -> "AttentionCall":
        return replace(
            self,
            queries=self.queries[:, :, :tokens],
            keys=self.keys[:, :, :tokens],
            values=self.values[:, :, :tokens],
        )


# Given each layer's call, and its log-sum-exp: [real tokens, heads].
Observer = Callable[[AttentionCall, torch.Tensor], None]


class ForwardPass:
    """Appends `tokens`, [rows, new tokens], to `sequences`, a layer at a time.

    Padding is dropped here, so it never becomes a sink or skews a scale.
    """

    def __init__(
        self, cache: tightkv.Cache, sequences: list[tightkv.Sequence], tokens: Tokens
    ) -> None:
        self.sequences = sequences
        self.tokens = tokens
        self.next_layer = 0
        self._cache = cache
        real = tokens != PADDING
        self._lengths: list[int] = real.sum(axis=1).tolist()
        self._real = None if real.all() else torch.from_numpy(real)
        self._shape = tokens.shape
        self._tracks_gradients = torch.is_grad_enabled()

    def attend(self, call: AttentionCall, observer: Observer | None) -> torch.Tensor:
        """Returns [rows, new tokens, heads, value dim], with zeros at the padding."""
        packed = self._cache.attend(  # type: ignore[call-overload]
            call.layer,
            self.sequences,
            self._pack(call.queries),
            self._pack(call.keys),
            self._pack(call.values),
            self._lengths,
            scale=call.scale,
            softcap=call.softcap,
            sink_logits=call.sink_logits,
            return_lse=observer is not None,
        )
        if observer is not None:
            packed, log_sums = packed
            observer(call, log_sums)
        self.next_layer += 1
        output = self._unpack(packed)
        if self._tracks_gradients:
            output = _NoGradient.apply(output, call.queries, call.keys, call.values)
        return output

    def _pack(self, states: torch.Tensor) -> torch.Tensor:
        """[rows, heads, new tokens, dim] to [real tokens, heads, dim]; a view where possible."""
        if self._real is not None:
            return states.transpose(1, 2)[self._real]
        if self._shape[1] == 1:
            return states.squeeze(2)
        return states.transpose(1, 2).flatten(0, 1)

    def _unpack(self, packed: torch.Tensor) -> torch.Tensor:
        if self._real is not None:
            padded = packed.new_zeros(*self._shape, *packed.shape[1:])
            padded[self._real] = packed
            return padded
        if self._shape[1] == 1:
            return packed.unsqueeze(1)
        return torch.unflatten(packed, 0, self._shape)


class _NoGradient(torch.autograd.Function):
    """Makes a backward pass fail, where it would otherwise skip attention in silence."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise RuntimeError("attention over a TightCache has no gradient; train with a stock cache")
