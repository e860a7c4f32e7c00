"""What the llama.cpp suites measure."""

from dataclasses import dataclass
from enum import Enum

from tightkv._measure.timing import Result


class Measure(str, Enum):
    DECODING = "Decoding, tokens/s"
    READING = "Reading a batch, tokens/s"
    PROMPT = "Reading a whole prompt, tokens/s"
    MEMORY = "Resident memory for the cache, MB"
    SAVING = "Saving a slot, ms"
    RESTORING = "Restoring a slot, ms"
    KL = "Mean KL from stock f16"


@dataclass(frozen=True)
class Row:
    measure: Measure
    tokens: int  # In the cache.
    contestant: str
    value: float  # The median, if there were rounds.
    quartiles: tuple[float, float] | None = None


def rate(measure: Measure, tokens: int, result: Result, tokens_per_turn: int) -> Row:
    fast, slow = (1e3 * tokens_per_turn / ms for ms in result.quartiles_ms)
    return Row(measure, tokens, result.contestant, 1e3 * tokens_per_turn / result.ms, (slow, fast))
