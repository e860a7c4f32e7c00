"""The settings of a cache."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tightkv import _convert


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
