"""Policies that score a text by having the model read it again, and so live outside the core."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from transformers import PreTrainedModel

import tightkv
from tightkv._options import PolicyArgument, as_policy
from tightkv.transformers._chat import ChatFormat
from tightkv.transformers._evicting import Scores
from tightkv.transformers._kvzip import kvzip_scores
from tightkv.transformers._policies import DEFAULT_POLICY
from tightkv.transformers._prefill import Progress

if TYPE_CHECKING:
    from tightkv.transformers._cache import TightCache


@dataclass(frozen=True)
class ReplayingPolicy:
    name: str
    share: str  # Who competes for places, as in `Sequence.evict`.
    scores: Callable[[PreTrainedModel, ChatFormat, TightCache, Progress | None], Scores]
    summaries: int | None = None

    def first_reading(self) -> tightkv.Policy:
        """The core's policy, which scores the text as it is read, and makes the summaries."""
        return tightkv.Policy(DEFAULT_POLICY, summaries=self.summaries)

    def check(self, keep: float | None, budget: int | None) -> None:
        if keep is None or budget is not None:
            raise ValueError(
                f"policy {self.name!r} got keep={keep} and budget={budget}, but it scores "
                "the whole text once; give it keep, and no budget"
            )


_POLICIES = [ReplayingPolicy("kvzip", "model", kvzip_scores)]


def replaying_policy(policy: PolicyArgument) -> ReplayingPolicy | None:
    """The one that `policy` names. None for any other value, which is the core's to judge."""
    asked = as_policy(policy)
    found = next((each for each in _POLICIES if asked and each.name == asked.name), None)
    if asked is None or found is None:
        return None
    if asked.parameters:
        raise ValueError(
            f"policy {found.name!r} takes no parameters; leave out {', '.join(asked.parameters)}"
        )
    return replace(found, share=asked.share or found.share, summaries=asked.summaries)


def eviction_salt(keep: float, replaying: ReplayingPolicy | None) -> str:
    """What a cache's settings do not say of an eviction. Stores' keys depend on this very text."""
    salt = f"keep={float(keep)} " + (f"{replaying.name}=True" if replaying else "kvzip=False")
    if replaying and replaying.share != "model":
        salt += f" share={replaying.share}"
    return salt
