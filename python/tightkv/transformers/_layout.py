"""What a model's layers keep, and the settings of the core that follow from it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

import tightkv
from tightkv import _convert
from tightkv.transformers._layers import LayerKinds
from tightkv.transformers._model import DTYPES
from tightkv.transformers._policies import with_summaries


@dataclass(frozen=True)
class AttentionLayer:
    """A layer that stores keys and values, and so is a layer of the core."""

    index: int  # In the model.
    kv_heads: int
    head_dim: int
    value_dim: int
    window: int | None
    chunked: bool  # The window is a chunk, which does not slide.
    latent: bool  # It stores one vector a token, from which it expands all heads.
    rope: tightkv.Rope | None  # None if no fixed turn describes its keys.
    roll: int  # So many last channels are moved to the front, where the core's RoPE is.
    shared: bool = False  # Later layers attend to its keys and values too.
    stored_once: bool = False  # The core's layer is latent too, so its keys leave the latent out.

    @property
    def key_dim(self) -> int:
        """The first so many channels of a rolled key are the core's."""
        return self.head_dim - self.value_dim if self.stored_once else self.head_dim

    def whole_keys(self, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """All that a query meets, from what the core holds."""
        return torch.cat([keys, values], -1) if self.stored_once else keys


@dataclass(frozen=True)
class Layout:
    kinds: LayerKinds
    attention: tuple[AttentionLayer, ...]
    recurrent_shapes: Mapping[str, tuple[torch.Size, torch.dtype]]  # Of each tensor of a row.
    dtype: torch.dtype
    first_position: int
    position_limit: int
    rope_changes: str | None  # The type of a RoPE that changes with the prompt's length.
    one_by_one: bool  # After the first pass, its recurrent layers are right only for lone tokens.

    def stored_with(self, options: Mapping[str, Any]) -> "Layout":
        """The layers as a core with these `core_options` holds them."""
        layers = [
            replace(x, stored_once=True, roll=x.head_dim - x.value_dim) if once else x
            for x, once in zip(self.attention, per_layer(options, "latent"), strict=True)
        ]
        return replace(self, attention=tuple(layers))

    def core_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords for `tightkv.Cache`: what the model implies, then `given`.

        A window that holds all of the model's positions would only keep its layer from being
        evicted, so it is left out.
        """
        once = [x.latent and x.roll in (0, x.head_dim - x.value_dim) for x in self.attention]
        kinds = {"layers": len(once), **({"latent": once} if any(once) else {})}
        layers, longest = self.stored_with(kinds | dict(given)).attention, self.position_limit - 1
        keeps_own_dtype = self.dtype == torch.bfloat16 or given.get("format") == "exact"
        options = {
            **kinds,
            "kv_heads": [layer.kv_heads for layer in layers],
            "head_dim": [layer.key_dim for layer in layers],
            "value_dim": [layer.value_dim for layer in layers],
            "window": [x.window if x.window and x.window <= longest else None for x in layers],
            "dtype": DTYPES[self.dtype] if keeps_own_dtype else "float16",
            "rope": [layer.rope for layer in layers],
            **given,
            "policy": with_summaries(given.get("policy")),
        }
        if options.get("skip_values") is None:
            options["skip_values"] = _is_coarse(options)
        self._check_rope(options)
        return options

    def _check_rope(self, options: Mapping[str, Any]) -> None:
        """Says why RoPE is unknown, if the settings work with it and not without."""
        unknown = [i for i, rope in enumerate(per_layer(options, "rope")) if rope is None]
        if not unknown:
            return
        tightkv.Cache(**{**options, "rope": tightkv.Rope.none()})
        try:
            tightkv.Cache(**options)
        except ValueError as error:
            raise ValueError(f"{error}. {self.why_no_rope(unknown[0])}") from None

    def why_no_rope(self, layer: int) -> str:
        if self.rope_changes:
            return f"The model has {self.rope_changes!r} RoPE, which changes with length"
        return f"Layer {self.attention[layer].index}'s keys follow no RoPE that can be verified"


def per_layer(options: Mapping[str, Any], name: str) -> list[Any]:
    return _convert.per_layer(name, options.get(name), options["layers"])


def _is_coarse(options: Mapping[str, Any]) -> bool:
    """Whether rounding already costs so much that skipping values adds little to it."""
    keys, values = per_layer(options, "format"), per_layer(options, "value_format")
    return all(name in ("int4", "int3", "int2") for name in keys + [x for x in values if x])


def sinks_of(options: dict[str, Any], layer: int) -> int:
    """Those asked for, or the core's default."""
    window, sinks = (per_layer(options, name)[layer] for name in ("window", "sinks"))
    default = 0 if window else 4
    return default if sinks is None else int(sinks)
