"""KVzip as a policy. It has the model read a text again, and so lives outside the core."""

from dataclasses import dataclass

import tightkv
from tightkv._core import DEFAULT_POLICY
from tightkv._options import PolicyArgument, as_policy


@dataclass(frozen=True)
class Replaying:
    share: str  # Who competes for places, as in `Sequence.evict`.
    first_reading: tightkv.Policy  # It scores the text as that is read, and makes the summaries.


def replaying_policy(
    policy: PolicyArgument, keep: float | None, budget: int | None
) -> Replaying | None:
    """None for any other policy, which is the core's to judge."""
    asked = as_policy(policy)
    if asked is None or asked.name != "kvzip":
        return None
    if asked.parameters:
        raise ValueError(
            f"policy 'kvzip' takes no parameters; leave out {', '.join(asked.parameters)}"
        )
    if keep is None or budget is not None:
        raise ValueError(
            f"policy 'kvzip' got keep={keep} and budget={budget}, but it scores the whole text "
            "once; give it keep, and no budget"
        )
    first_reading = tightkv.Policy(DEFAULT_POLICY, summaries=asked.summaries)
    return Replaying(asked.share or "model", first_reading)
