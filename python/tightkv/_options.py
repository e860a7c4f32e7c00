"""The settings of a cache."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tightkv import _convert
from tightkv._policy_function import PolicyFunction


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

    `name` may also be a function that takes a `LayerTokens`, and returns an array of scores for
    each KV head. Higher scores stay.

    `share` says who competes for places under a `budget`, and in `evict` by default.

    Eviction leaves up to `summaries` tokens a head that stand for the evicted ones. They count as
    kept, and `read` does not return them. The default is 0 in a `Cache`, and 32 in `TightCache`.
    """

    name: str
    share: str | None
    parameters: dict[str, float]
    summaries: int | None = None
    function: PolicyFunction | None = None

    def __init__(
        self,
        name: str | PolicyFunction,
        share: str | None = None,
        *,
        summaries: int | None = None,
        **parameters: float,
    ) -> None:
        self.function = name if callable(name) else None
        self.name = "function" if callable(name) else _convert.text("policy", name)
        self.share = None if share is None else _convert.text("share", share)
        self.summaries = None if summaries is None else _convert.whole("summaries", summaries)
        self.parameters = {key: _convert.real(key, value) for key, value in parameters.items()}


PolicyArgument = str | Policy | PolicyFunction | None


def as_policy(policy: PolicyArgument) -> Policy | None:
    if policy is None or isinstance(policy, Policy):
        return policy
    if not isinstance(policy, str) and not callable(policy):
        raise TypeError(f"policy is {policy!r}; pass a name, a tightkv.Policy or a function")
    return Policy(policy)
