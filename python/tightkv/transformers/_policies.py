"""What the adapter adds to a policy, and to a fraction to keep."""

import copy
from collections.abc import Sequence

import numpy as np

import tightkv
from tightkv._core import DEFAULT_SUMMARIES
from tightkv._options import PolicyArgument, as_policy


def with_summaries(given: PolicyArgument) -> tightkv.Policy | None:
    policy = copy.copy(as_policy(given))
    if policy is not None and policy.summaries is None:
        policy.summaries = DEFAULT_SUMMARIES
    return policy


def check_keep(keep: float) -> None:
    if not 0 < keep <= 1:
        raise ValueError(f"keep is {keep}, expected a fraction in (0, 1]; 0.25 keeps a quarter")


def safe_keep(keep: float | None, tokens: int, recent: int | Sequence[int]) -> float | None:
    """The fraction to keep, so that the recent tokens take at most half of the places.

    They always stay, so they would crowd out the rest. None where raising the fraction would keep
    over a quarter: the text is then so short that eviction risks answers to save next to nothing.
    """
    fewest = 2 * int(np.max(recent))
    if keep is None or keep * tokens >= fewest:
        return keep
    return fewest / tokens if tokens >= 4 * fewest else None
