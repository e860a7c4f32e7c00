"""What the adapter evicts by, and how much, where the caller leaves that open."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import tightkv
from tightkv._options import as_policy

DEFAULT_POLICY = "far_echo"
DEFAULT_SUMMARIES = 32

# Stands for a snapshot's want of a policy, which no default may fill.
NO_POLICY = tightkv.Policy("none")


def core_policy(given: Mapping[str, Any]) -> tightkv.Policy | None:
    """That of a cache with these options."""
    policy = as_policy(given.get("policy"))
    if policy is NO_POLICY or (policy is None and given.get("budget") is None):
        return None
    policy = tightkv.Policy(DEFAULT_POLICY) if policy is None else copy.copy(policy)
    if policy.summaries is None:
        policy.summaries = DEFAULT_SUMMARIES
    return policy


def safe_keep(keep: float | None, tokens: int, recent: int | Sequence[int]) -> float | None:
    """The fraction to keep, so that the recent tokens take at most half of the places.

    They always stay, so they would crowd out the rest. None where raising the fraction would keep
    over a quarter: the text is then so short that eviction risks answers to save next to nothing.
    """
    fewest = 2 * int(np.max(recent))
    if keep is None or keep * tokens >= fewest:
        return keep
    return fewest / tokens if tokens >= 4 * fewest else None
