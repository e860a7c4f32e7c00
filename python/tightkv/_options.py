"""The settings of a cache."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tightkv import _convert, _core

_MAX_LAYERS = 4096


@dataclass(frozen=True, init=False)
class Rope:
    """A model's rotary embedding, over the first `2 * len(inv_freq)` channels.

    `inv_freq` is in radians per position. Channel i pairs with i + len(inv_freq), or, if
    `interleaved`, channel 2i with 2i + 1.
    """

    inv_freq: tuple[float, ...]
    interleaved: bool

    def __init__(self, inv_freq: ArrayLike, interleaved: bool = False) -> None:
        frequencies = _convert.reals("inv_freq", inv_freq, np.float64)
        object.__setattr__(self, "inv_freq", tuple(frequencies.tolist()))
        object.__setattr__(self, "interleaved", bool(interleaved))

    @classmethod
    def none(cls) -> "Rope":
        """Declares that a layer has no rotary embedding. `rope=None` only says nothing about it."""
        return cls([])


@dataclass(init=False)
class Policy:
    """An eviction policy with parameters, such as `Policy("snapkv", window=32)`.

    `share` says who competes for places under a `budget`, and in `evict` by default.
    """

    name: str
    share: str | None
    parameters: dict[str, float]

    def __init__(self, name: str, share: str | None = None, **parameters: float) -> None:
        self.name = _convert.text("policy", name)
        self.share = None if share is None else _convert.text("share", share)
        self.parameters = {key: _convert.real(key, value) for key, value in parameters.items()}


def native_policy(policy: str | Policy | None) -> _core.Policy | None:
    if policy is None:
        return None
    if isinstance(policy, str):
        policy = Policy(policy)
    if not isinstance(policy, Policy):
        raise TypeError(f"policy is {policy!r}; pass a name or a tightkv.Policy")
    return _core.Policy(policy.name, policy.parameters, policy.share)


def native_layers(layers: int, **settings: Any) -> list[_core.LayerOptions]:
    """Each setting is one value, or a list with one for each layer."""
    count = _convert.whole("layers", layers)
    if not 1 <= count <= _MAX_LAYERS:
        raise ValueError(f"layers is {count}; use a value from 1 to {_MAX_LAYERS}")
    columns = {name: _per_layer(name, value, count) for name, value in settings.items()}
    return [
        _native_layer({name: column[i] for name, column in columns.items()}) for i in range(count)
    ]


def _per_layer(name: str, value: Any, count: int) -> list[Any]:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        return [value] * count
    if len(value) != count:
        raise ValueError(
            f"{name} has {len(value)} values, but layers is {count}; "
            "pass one value, or one for each layer"
        )
    return list(value)


def _native_layer(layer: dict[str, Any]) -> _core.LayerOptions:
    rope, value_format = layer["rope"], layer["value_format"]
    if rope is not None and not isinstance(rope, Rope):
        raise TypeError(f"rope is a {type(rope).__name__}; pass tightkv.Rope(inv_freq)")
    return _core.LayerOptions(
        kv_heads=_convert.whole("kv_heads", layer["kv_heads"]),
        head_dim=_convert.whole("head_dim", layer["head_dim"]),
        value_dim=_convert.optional_whole("value_dim", layer["value_dim"]),
        format=_convert.text("format", layer["format"]),
        value_format=None if value_format is None else _convert.text("value_format", value_format),
        recent=_convert.whole("recent", layer["recent"], 64),
        sinks=_convert.optional_whole("sinks", layer["sinks"], 64),
        window=_convert.optional_whole("window", layer["window"], 64),
        rope=None if rope is None else _core.Rope(list(rope.inv_freq), rope.interleaved),
    )
