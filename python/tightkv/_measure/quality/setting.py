"""One way to configure a cache, and what it costs."""

import importlib
import runpy
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from transformers import PreTrainedModel

import tightkv
from tightkv._policy_function import PolicyFunction
from tightkv.transformers._documents.replaying import Replaying, replaying_policy
from tightkv.transformers._policies import check_keep
from tightkv.transformers._probe import layout_of


@dataclass(frozen=True)
class Setting:
    """`policy` is a name, with any parameters after a colon: "echo:ahead=64,share=layer".

    A Python function is named as "file.py:function" or "package.module:function".
    """

    format: str
    policy: str | None = None
    keep: float = 1.0
    options: Mapping[str, Any] = field(default_factory=dict)  # More keywords for the cache.
    working_set: float = 1.0

    def __post_init__(self) -> None:
        check_keep(self.keep)

    @property
    def family(self) -> str:
        """The label without the fractions kept and read."""
        options = (f"{name}={value}" for name, value in self.options.items())
        return " ".join(filter(None, [self.format, *options, self.policy]))

    @property
    def label(self) -> str:
        return self.stored + f", reading {100 * self.working_set:g}%" * (self.working_set < 1)

    @property
    def stored(self) -> str:
        """The label without the fraction read."""
        return self.family + f" {100 * self.keep:g}%" * (self.keep < 1)

    @property
    def replaying(self) -> Replaying | None:
        return replaying_policy(
            parse_policy(self.policy) if self.policy else None,
            self.keep,
            self.options.get("budget"),
        )

    def cache_keywords(self) -> dict[str, Any]:
        policy = parse_policy(self.policy) if self.policy else None
        if replaying := self.replaying:
            policy = replaying.first_reading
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


@cache
def parse_policy(text: str) -> tightkv.Policy:
    name, _, listed = text.partition(":")
    function = None
    if "." in name:
        attribute, _, listed = listed.partition(":")
        function = _load_function(name, attribute)
    try:
        pairs = dict(pair.split("=") for pair in listed.split(",") if pair)
        share, summaries = pairs.pop("share", None), pairs.pop("summaries", None)
        count = None if summaries is None else int(summaries)
        parameters = {key: float(value) for key, value in pairs.items()}
    except ValueError:
        raise ValueError(
            f"policy is {text!r}, expected a name and then parameters, as in 'echo:ahead=64', "
            "or a function, as in 'mine.py:score'"
        ) from None
    return tightkv.Policy(function or name, share=share, summaries=count, **parameters)


def _load_function(source: str, name: str) -> PolicyFunction:
    try:
        is_file = source.endswith(".py")
        members = runpy.run_path(source) if is_file else vars(importlib.import_module(source))
    except Exception as error:  # It is the user's own code.
        raise ValueError(f"cannot load the policy from {source}: {error!r}") from error
    if not callable(members.get(name)):
        raise ValueError(f"{source} has no function {name!r}; name one, as in '{source}:score'")
    function: PolicyFunction = members[name]
    return function
