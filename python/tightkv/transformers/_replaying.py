"""Policies that score a text by having the model read it again, and so live outside the core."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from transformers import PreTrainedModel

from tightkv.transformers._chat import ChatFormat
from tightkv.transformers._kvzip import Scores, kvzip_scores
from tightkv.transformers._prefill import Progress

if TYPE_CHECKING:
    from tightkv.transformers._cache import TightCache


@dataclass(frozen=True)
class ReplayingPolicy:
    name: str
    share: str  # Who competes for places, as in `Sequence.evict`.
    scores: Callable[[PreTrainedModel, ChatFormat, TightCache, Progress | None], Scores]

    def check(self, keep: float | None, budget: int | None) -> None:
        if keep is None or budget is not None:
            raise ValueError(
                f"policy {self.name!r} got keep={keep} and budget={budget}, but it scores "
                "the whole text once; give it keep, and no budget"
            )


_POLICIES = [ReplayingPolicy("kvzip", "model", kvzip_scores)]


def replaying_policy(policy: object) -> ReplayingPolicy | None:
    """The one that `policy` names. None for any other value, which is the core's to judge."""
    return next((each for each in _POLICIES if each.name == policy), None)


def eviction_salt(keep: float, replaying: ReplayingPolicy | None) -> str:
    """What a cache's settings do not say of an eviction. Stores' keys depend on this very text."""
    return f"keep={float(keep)} " + (f"{replaying.name}=True" if replaying else "kvzip=False")
