"""One way to configure a cache, and what it costs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import PreTrainedModel

import tightkv
from tightkv.transformers._cache import check_keep
from tightkv.transformers._probe import layout_of
from tightkv.transformers._replaying import replaying_policy


@dataclass(frozen=True)
class Setting:
    """`policy` is a name, with any parameters after a colon: "echo:ahead=64,share=layer"."""

    format: str
    policy: str | None = None
    keep: float = 1.0
    options: Mapping[str, Any] = field(default_factory=dict)  # More keywords for the cache.

    def __post_init__(self) -> None:
        check_keep(self.keep)

    @property
    def family(self) -> str:
        """The label without the fraction kept."""
        options = (f"{name}={value}" for name, value in self.options.items())
        return " ".join(filter(None, [self.format, *options, self.policy]))

    @property
    def label(self) -> str:
        return self.family if self.keep == 1 else f"{self.family} {100 * self.keep:g}%"

    def cache_keywords(self) -> dict[str, Any]:
        in_the_cache = self.policy is not None and not replaying_policy(self.policy)
        policy = _parse_policy(str(self.policy)) if in_the_cache else None
        return {"format": self.format, "policy": policy, **self.options}


def full_cache(model: PreTrainedModel) -> Setting:
    """The uncompressed 16-bit cache that the others are compared with."""
    dtype = "bfloat16" if model.dtype == torch.bfloat16 else "float16"
    return Setting("exact", options={"dtype": dtype})


def float16_bytes(model: PreTrainedModel, tokens: int) -> int:
    """The keys and values of a dense 16-bit cache, with nothing else counted."""
    total = 0
    for layer in layout_of(model).attention:
        width = layer.head_dim + (0 if layer.latent else layer.value_dim)  # A latent is both.
        total += 2 * min(tokens, layer.window or tokens) * layer.kv_heads * width
    return total


def _parse_policy(text: str) -> tightkv.Policy:
    name, _, listed = text.partition(":")
    try:
        pairs = dict(pair.split("=") for pair in listed.split(",") if pair)
        share = pairs.pop("share", None)
        parameters = {key: float(value) for key, value in pairs.items()}
    except ValueError:
        raise ValueError(
            f"policy is {text!r}, expected a name and then parameters, as in 'echo:ahead=64'"
        ) from None
    return tightkv.Policy(name, share=share, **parameters)
