"""What a working set costs in answers and gains in speed, in either host."""

from dataclasses import dataclass

TOKENS = 16_000  # Of a context, unless the user or the model's limit says otherwise.
TIMED_TOKENS = 32  # In a turn: whole intervals between full passes.


@dataclass(frozen=True)
class ShareResult:
    cache: str
    share: float  # 1 for everything read.
    score: float  # From 0 to 1.
    tokens_per_second: float
