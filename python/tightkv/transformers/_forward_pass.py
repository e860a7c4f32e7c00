"""One forward pass: turns each layer's padded tensors into a call to the core."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NoReturn

import torch

import tightkv
from tightkv.transformers._attention import (
    AttentionCall,
    check_arguments,
    core_tensors,
    logits,
    visible,
)
from tightkv.transformers._layout import AttentionLayer, Layout
from tightkv.transformers._routing import Function
from tightkv.transformers._tokens import MEDIA, PADDING, Tokens

# Given each layer's call, and its log-sum-exp: [real tokens, heads].
Observer = Callable[[AttentionCall, torch.Tensor], None]

_Pair = tuple[torch.Tensor, torch.Tensor]
_BLOCK = 256  # Queries whose logits for later tokens are held at once.


class ForwardPass:
    """Appends `tokens`, [rows, new tokens], to `sequences`, a layer at a time.

    Padding is dropped here, so it never becomes a sink or skews a scale. With `reads_masks`, the
    model's masks cover the new tokens, and may let some see later ones, as an image's do.
    """

    def __init__(
        self,
        core: tightkv.Cache,
        layout: Layout,
        sequences: list[tightkv.Sequence],
        tokens: Tokens,
        *,
        inputs: Collection[str],
        reads_masks: bool,
        observer: Observer | None,
    ) -> None:
        self.reads_masks = reads_masks
        self.text_saw_later_tokens = False
        self._core = core
        self._layers = layout.attention
        self._sequences = sequences
        self._tokens = tokens
        self._inputs = inputs
        self._observer = observer
        real = tokens != PADDING
        self._lengths: list[int] = real.sum(axis=1).tolist()
        self._real = torch.from_numpy(real)
        self._padded = not real.all()
        self._done = 0
        self._staged: _Pair | None = None
        self._shared: list[tuple[int, _Pair, list[tightkv.Sequence]]] = []
        self._beyond: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}

    def stage(self, index: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Notes what a layer passed to `update`. It is stored when its queries arrive."""
        due = self._layers[self._done].index if self._done < len(self._layers) else None
        if self._staged is not None or index != due:
            self._refuse(index if self._staged is None else due)
        self._staged = keys, values

    def check_finished(self) -> None:
        if self._done < len(self._layers):
            self._refuse(self._layers[self._done].index)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(
        self,
        stock: Function,
        eager: Function,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        *more: Any,
        **options: Any,
    ) -> Any:
        """The output is [rows, queries, heads, value dim], with zeros at the padding."""
        number, stored, before = self._done, self._staged, None
        if stored is None:
            source = next((each for each in self._shared if each[1][0] is key), None)
            if source is None:  # An image's encoder, or the like.
                return stock(module, query, key, value, attention_mask, *more, **options)
            number, stored, before = source
        layer = self._layers[number]
        check_arguments(layer.index, options, self._inputs)
        if not layer.latent and not (_same(key, stored[0]) and _same(value, stored[1])):
            self._refuse(layer.index)
        if not getattr(module, "is_causal", True) and stock is not eager and before is None:
            self._check_has_mask(layer, attention_mask)

        queries, keys, values, to_values = core_tensors(layer, module, query, stored)
        scale = options.get("scaling") or query.shape[-1] ** -0.5
        softcap, sink_logits = options.get("softcap"), options.get("s_aux")
        call = AttentionCall(number, queries, keys, values, scale, softcap, sink_logits, module)
        beyond = self._seen_beyond(layer, attention_mask) if self.reads_masks else None
        if before is None:
            if layer.shared:
                earlier = [row.fork() for row in self._sequences] if key.shape[2] > 1 else []
                self._shared.append((number, stored, earlier))
            output = self._store_and_attend(call, self._sequences, beyond)
            self._staged, self._done = None, number + 1
        else:
            output = self._attend_again(call, before, beyond)
        if torch.is_grad_enabled():
            output = _NoGradient.apply(output, query, key, value)
        if to_values is not None:
            output = torch.einsum("bthr,hdr->bthd", output, to_values)
        return output, None

    def _store_and_attend(
        self, call: AttentionCall, sequences: list[tightkv.Sequence], beyond: torch.Tensor | None
    ) -> torch.Tensor:
        needs_sums = beyond is not None or self._observer is not None
        packed = self._core.attend(  # type: ignore[call-overload]
            call.layer,
            sequences,
            self._pack(call.queries),
            self._pack(call.keys)[..., : self._layers[call.layer].key_dim],
            self._pack(call.values),
            self._lengths,
            return_lse=needs_sums,
            **self._options(call),
        )
        if not needs_sums:
            return self._unpack(packed)
        packed, log_sums = packed
        if self._observer is not None:
            self._observer(call, log_sums)
        output = self._unpack(packed)
        if beyond is not None:
            _add_tokens(call, beyond, output, self._unpack(log_sums))
        return output

    def _attend_again(
        self, call: AttentionCall, before: list[tightkv.Sequence], beyond: torch.Tensor | None
    ) -> torch.Tensor:
        """For a layer that shares another's keys, which may ask only about the last tokens."""
        count = call.queries.shape[2]
        if count > 1 or beyond is not None:
            # By now, the window has moved on and the pass's own tokens may be compressed.
            skipped = (0, 0, call.keys.shape[2] - count, 0)
            whole = replace(call, queries=torch.nn.functional.pad(call.queries, skipped))
            beyond = None if beyond is None else torch.nn.functional.pad(beyond, skipped)
            return self._store_and_attend(whole, [row.fork() for row in before], beyond)[:, -count:]
        queries, options = call.queries.transpose(1, 2), self._options(call)
        output = queries.new_zeros(*queries.shape[:3], call.values.shape[-1])
        for row, sequence in enumerate(self._sequences):
            if self._tokens[row, -1] != PADDING:
                output[row] = sequence.attend(call.layer, queries[row], **options)
        return output

    def _options(self, call: AttentionCall) -> dict[str, Any]:
        layer = self._layers[call.layer]
        return {
            "scale": call.scale,
            "softcap": call.softcap,
            "sink_logits": call.sink_logits,
            "chunk": layer.window if layer.chunked else None,
        }

    def _seen_beyond(self, layer: AttentionLayer, mask: torch.Tensor | None) -> torch.Tensor | None:
        """[rows, queries, new tokens]: what the mask shows that causal attention does not."""
        if mask is None:
            return None
        if id(mask) not in self._beyond:  # Layers of one kind share a mask.
            sees, columns = visible(mask), torch.arange(self._tokens.shape[1])
            asked = slice(-sees.shape[1], None)
            usual = columns <= columns[asked, None]
            if layer.window and not layer.chunked:
                usual &= columns > columns[asked, None] - layer.window
            real = self._real[:, asked, None] & self._real[:, None]
            if not layer.chunked and (usual & real & ~sees).any():
                raise ValueError(
                    f"layer {layer.index}'s mask hides earlier tokens of this input, which "
                    "TightCache cannot do; use a stock cache"
                )
            beyond = sees & real & ~usual
            is_text = torch.from_numpy(self._tokens[:, asked] > MEDIA)
            self.text_saw_later_tokens |= bool(beyond[is_text].any())
            self._beyond[id(mask)] = mask, beyond if beyond.any() else None
        return self._beyond[id(mask)][1]

    def _check_has_mask(self, layer: AttentionLayer, mask: torch.Tensor | None) -> None:
        """sdpa leaves out the mask of a plain first pass, and goes by the layer's `is_causal`."""
        is_first = not any(row.length(self._done) for row in self._sequences)
        is_plain = not self._padded and (mask is None or not self.reads_masks)
        if is_first and is_plain and self._tokens.shape[1] > 1:
            raise ValueError(
                f"layer {layer.index} is not causal under sdpa, and this input has no mask to say "
                "what each token sees; pass the processor's token_type_ids, or use a stock cache"
            )

    def _pack(self, states: torch.Tensor) -> torch.Tensor:
        """[rows, heads, new tokens, dim] to [real tokens, heads, dim]; a view where possible."""
        if self._padded:
            return states.transpose(1, 2)[self._real]
        return states.squeeze(2) if states.shape[2] == 1 else states.transpose(1, 2).flatten(0, 1)

    def _unpack(self, packed: torch.Tensor) -> torch.Tensor:
        if not self._padded:
            return torch.unflatten(packed, 0, self._tokens.shape)
        padded = packed.new_zeros(*self._tokens.shape, *packed.shape[1:])
        padded[self._real] = packed
        return padded

    def _refuse(self, index: int | None) -> NoReturn:
        raise RuntimeError(
            f"layer {index} does not attend as it did when the cache was made: it skips the cache, "
            "or computes on the keys or values, taking what the cache returns for all of them; "
            "use a stock cache"
        )


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first is second or torch.equal(first, second)


@torch.no_grad()
def _add_tokens(
    call: AttentionCall, seen: torch.Tensor, output: torch.Tensor, log_sums: torch.Tensor
) -> None:
    """Lets the new tokens in `seen` join softmaxes that have been taken without them."""
    group = call.queries.shape[1] // call.keys.shape[1]
    for row, sees in enumerate(seen):
        for asking in filter(len, sees.any(1).nonzero()[:, 0].split(_BLOCK)):
            added = sees[asking].any(0)
            more = logits(call, call.queries[row][:, asking], call.keys[row][:, added])
            more = more.masked_fill(~sees[asking][:, added], -torch.inf)
            weights = torch.cat([log_sums[row, asking].T[..., None], more], -1).softmax(-1)
            values = call.values[row][:, added].float().repeat_interleave(group, 0)
            so_far = weights[..., :1] * output[row, asking].transpose(0, 1)
            output[row, asking] = (so_far + weights[..., 1:] @ values).transpose(0, 1).to(output)


class _NoGradient(torch.autograd.Function):
    """Makes a backward pass fail, where it would otherwise skip attention in silence."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise RuntimeError("attention over a TightCache has no gradient; train with a stock cache")
