"""Finds out what a model's layers do, by showing them a few tokens twice.

The second time, the tokens are at other positions and seem to follow many more. The keys then show
each layer's RoPE, and the masks its window. What cannot be served is a `NotImplementedError` here.
"""

import weakref
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from transformers import Cache, PreTrainedModel

import tightkv
from tightkv.transformers._attention import check_arguments, core_tensors, visible
from tightkv.transformers._keyword import passing
from tightkv.transformers._layers import (
    RecurrentState,
    layer_kinds,
    make_layers,
    recurrent_state,
)
from tightkv.transformers._layout import AttentionLayer, Layout
from tightkv.transformers._model import (
    check_runs_here,
    input_names,
    is_offloaded,
    placeholder_ids,
    position_limit,
    text_config,
)
from tightkv.transformers._rope import find_rope, rope_changes
from tightkv.transformers._routing import Function, attending_with

_DISTANCES = (1, 37, 1000)  # One a row. Fast pairs show at the first, and slow ones at the last.
_TOKENS = 2  # The fewest that show whether attention is causal.
_FARTHEST = 2**21  # Windows are looked for up to here.

# For each model, its type and configuration when it was probed, and what was found.
_known: weakref.WeakKeyDictionary[PreTrainedModel, tuple[object, Layout]] = (
    weakref.WeakKeyDictionary()
)


def layout_of(model: PreTrainedModel) -> Layout:
    """Raises `ValueError` for a model that cannot be served."""
    check_runs_here(model)
    state = model.dtype, repr(model.config.to_dict()), text_config(model)._attn_implementation
    if model not in _known or _known[model][0] != state:
        _known[model] = state, probe(model)
    return _known[model][1]


def probe(model: PreTrainedModel, *, has_weights: bool = True) -> Layout:
    """Without weights, RoPE stays unknown, and only shapes are checked."""
    try:
        with torch.no_grad():
            return _probe(_stand_in(model), has_weights)
    except NotImplementedError as reason:
        cause, why = None, str(reason)
    except Exception as error:
        cause, why = error, f"a trial pass fails with {error!r:.200}"
    why = why.removesuffix("; leave it out, or use a stock cache").removesuffix(
        "; use a stock cache"
    )
    raise ValueError(
        f"TightCache cannot serve this {model.config.model_type!r} model: {why}; use a stock cache"
    ) from cause


@dataclass
class _Call:
    """What one layer stored, and what it then gave to attention."""

    index: int
    stored: tuple[torch.Tensor, torch.Tensor]
    eager: Function
    module: Any
    tensors: tuple[torch.Tensor, torch.Tensor, torch.Tensor]
    mask: torch.Tensor | None
    options: dict[str, Any]


class _Trial:
    """One pass, in which a token attends only to itself, so that its position changes only keys."""

    def __init__(
        self, model: PreTrainedModel, seen: int, distances: torch.Tensor, state: RecurrentState
    ) -> None:
        self.seen = seen
        self.layers = make_layers(self, layer_kinds(model.config), state)
        self.calls: list[_Call] = []
        self._staged: tuple[int, tuple[torch.Tensor, torch.Tensor]] | None = None
        self._inputs = input_names(model)

        taken = {*placeholder_ids(model), getattr(text_config(model), "pad_token_id", None)}
        ids = [id for id in range(5, 30) if id not in taken][: len(distances) * _TOKENS]
        cache = Cache(layers=self.layers)
        attributes = set(vars(cache))
        inputs = {"input_ids": torch.tensor(ids).view(-1, _TOKENS), **passing(cache)}
        if "position_ids" in self._inputs:
            inputs["position_ids"] = distances[:, None] + torch.arange(_TOKENS)
        with attending_with(self._attend):
            self.output: torch.Tensor = model(**inputs, use_cache=True, output_attentions=False)[0]
        self._check_attended()
        if extra := vars(cache).keys() - attributes:
            raise NotImplementedError(f"it keeps {min(extra)!r} in its cache")

    def mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.seen + query_length, 0

    def dense(self, index: int) -> tuple[None, None]:
        return None, None

    def stage(self, index: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        self._check_attended()
        if any(call.index == index for call in self.calls):
            raise NotImplementedError(f"layer {index} stores its tokens twice")
        self._staged = index, (keys, values)

    def _check_attended(self) -> None:
        if self._staged is not None:
            raise NotImplementedError(
                f"layer {self._staged[0]} computes attention itself from what the cache returns"
            )

    def _attend(
        self,
        stock: Function,
        eager: Function,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        earlier = ((c.index, c.stored) for c in self.calls if c.stored[0] is key)
        source, self._staged = self._staged or next(earlier, None), None
        if source is None:
            name = getattr(module, "layer_idx", type(module).__name__)
            raise NotImplementedError(f"layer {name} attends to keys that the cache never gets")
        try:
            check_arguments(source[0], options, self._inputs)
        except ValueError as error:
            raise NotImplementedError(str(error)) from None
        tensors = query, key, value
        self.calls.append(_Call(*source, eager, module, tensors, attention_mask, options))
        output = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
        return output.transpose(1, 2).contiguous(), None


def _probe(model: PreTrainedModel, has_weights: bool) -> Layout:
    config, limit = text_config(model), position_limit(model)
    if model.config.is_encoder_decoder or getattr(config, "add_cross_attention", False):
        raise NotImplementedError(
            "it has cross-attention (is_encoder_decoder, add_cross_attention)"
        )
    if config._attn_implementation not in ("sdpa", "eager"):
        raise NotImplementedError(
            f'its attention is {config._attn_implementation!r}, and not "sdpa" or "eager", to '
            "which model.set_attn_implementation() can set it"
        )
    distances = torch.tensor(_DISTANCES).clamp(max=limit - _TOKENS)
    reach = max(
        getattr(config, name, 0) or 0 for name in ("sliding_window", "attention_chunk_size")
    )
    held_before = _row_tensors(model)
    near = _Trial(model, 0, distances * 0, {})
    if not near.calls:
        raise NotImplementedError("none of its layers keeps keys and values in the cache")
    state = recurrent_state(near.layers)
    if hidden := _row_tensors(model) - held_before:
        raise NotImplementedError(f"it keeps {min(hidden)[0]} outside the cache")
    far = _Trial(model, min(2 * reach or min(limit - _TOKENS, 2**17), _FARTHEST), distances, {})

    layers: dict[int, AttentionLayer] = {}
    for call, moved in zip(near.calls, far.calls, strict=True):
        try:
            layer = _describe(model, call, moved, far.seen, distances, has_weights)
            if call.index in layers and layers[call.index].window != layer.window:
                raise NotImplementedError("shares its keys with a layer that has another window")
        except NotImplementedError as reason:
            raise NotImplementedError(f"layer {call.index} {reason}") from None
        layers[call.index] = replace(layer, shared=call.index in layers)
    shapes = {name: (tensor.shape[1:], tensor.dtype) for name, tensor in state.items()}
    one_by_one = has_weights and bool(state) and _forgets(model, distances, state)
    kinds, changes = layer_kinds(model.config), rope_changes(model)
    return Layout(
        kinds,
        tuple(layers.values()),
        shapes,
        model.dtype,
        _first_position(model),
        limit,
        changes,
        one_by_one,
    )


def _first_position(model: Any) -> int:
    """A few models count from 1."""
    if not model.can_generate():
        return 0
    zero = torch.zeros(1, 1, dtype=torch.long)
    first = model.prepare_inputs_for_generation(zero, position_ids=zero).get("position_ids")
    return 0 if first is None else int(first)


def _forgets(model: PreTrainedModel, distances: torch.Tensor, state: RecurrentState) -> bool:
    """Whether a pass of several tokens ignores a part of the recurrent state, as Mamba 1's does."""

    def ignores(part: str) -> bool:
        start = {x: torch.full_like(y, torch.nan if part in x else 0) for x, y in state.items()}
        return not _Trial(model, _TOKENS, distances, start).output.isnan().any()

    return any(ignores(part) for part in {name.split(".")[1] for name in state})


def _describe(
    model: PreTrainedModel,
    call: _Call,
    moved: _Call,
    seen: int,
    distances: torch.Tensor,
    has_weights: bool,
) -> AttentionLayer:
    latent = not all(map(torch.equal, call.stored, call.tensors[1:]))
    if latent and not hasattr(call.module, "kv_b_proj"):
        raise NotImplementedError("computes on the keys or values that the cache returns")
    keys, moved_keys = (torch.cat(c.stored, -1) if latent else c.stored[0] for c in (call, moved))
    rope, roll = find_rope(model, keys, moved_keys, distances) if has_weights else (None, 0)
    layer = AttentionLayer(
        call.index,
        keys.shape[1],
        keys.shape[-1],
        call.stored[0 if latent else 1].shape[-1],
        *_window(model, moved, seen),
        latent,
        rope,
        roll,
    )
    if has_weights:
        _check_same_output(layer, call)
    return layer


def _window(model: PreTrainedModel, call: _Call, seen: int) -> tuple[int | None, bool]:
    """From the mask of two tokens that follow `seen`, which is where a chunk begins."""
    if call.mask is None or (sees := visible(call.mask)[0])[0, -1]:
        raise NotImplementedError("is not causal (see is_decoder and use_bidirectional_attention)")
    first, second = (int(row.sum()) for row in sees)
    config = text_config(model)
    if sees.shape[1] == seen + _TOKENS and sees[1, -second:].all():
        if second == seen + _TOKENS:
            if getattr(type(config), "sliding_window", None) and _slides(config):
                raise NotImplementedError("has a window in the stock cache, but not in its mask")
            return None, False
        if second == first:
            return first, False
        if (first, second) == (1, 2):
            return config.attention_chunk_size, True
    raise NotImplementedError("attends in a pattern that is no window and no chunk")


def _slides(config: Any) -> bool:
    return not hasattr(config, "layer_types") and (config.sliding_window or _FARTHEST) < _FARTHEST


def _check_same_output(layer: AttentionLayer, call: _Call) -> None:
    """The core against the model's own attention, on logits large enough to show a soft cap."""
    queries, keys, values = (tensor[:1].float() for tensor in call.tensors)
    scale = call.options.get("scaling") or queries.shape[-1] ** -0.5
    noise = torch.randn(queries.shape, generator=torch.Generator().manual_seed(0))
    loudness = 1 if layer.latent else 4
    queries = noise * loudness / (scale * keys.norm(dim=-1).mean()).clamp_min(1e-3)
    mask = torch.full((1, 1, _TOKENS, _TOKENS), -torch.inf).triu(1)
    expected = call.eager(call.module, queries, keys, values, mask, **call.options)[0][0]

    stored = call.stored[0][:1], call.stored[1][:1]
    *tensors, to_values = core_tensors(
        layer, call.module, queries.to(stored[0].dtype) if layer.latent else queries, stored
    )
    sizes: dict[str, Any] = {"value_dim": layer.value_dim, "format": "exact", "dtype": "float32"}
    found = (
        tightkv.Cache(1, layer.kv_heads, layer.head_dim, **sizes)
        .sequence()
        .attend(
            0,
            *(tensor[0].transpose(0, 1).float() for tensor in tensors),
            scale=scale,
            softcap=call.options.get("softcap"),
            sink_logits=call.options.get("s_aux"),
        )
    )
    if to_values is not None:
        found = torch.einsum("thr,hdr->thd", found, to_values.float())
    if (found - expected).norm() > (0.05 if layer.latent else 0.01) * expected.norm():
        raise NotImplementedError("has an attention function that computes something else")


def _row_tensors(model: PreTrainedModel) -> set[tuple[str, int]]:
    """What the modules themselves hold for each row of a trial."""
    return {
        (f"{path}.{name}", id(value))
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if torch.is_tensor(value) and value.ndim > 1 and len(value) == len(_DISTANCES)
    }


def _stand_in(module: Any) -> Any:
    """A module with the same weights, in eval mode and without hooks, whose changes are its own."""
    module = getattr(module, "_orig_mod", module)
    twin = object.__new__(type(module))
    blank = vars(torch.nn.Module())
    vars(twin).update(
        {name: value for name, value in vars(module).items() if not hasattr(torch.nn.Module, name)},
        **{name: value for name, value in blank.items() if "hook" in name},
        training=False,
        _buffers=dict(module._buffers),
        _modules={name: None if m is None else _stand_in(m) for name, m in module._modules.items()},
    )
    if is_offloaded(module):
        twin.forward = partial(_with_weights, twin)
    return twin


def _with_weights(module: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = module._hf_hook.pre_forward(module, *args, **kwargs)
    return module._hf_hook.post_forward(module, type(module).forward(module, *args, **kwargs))
