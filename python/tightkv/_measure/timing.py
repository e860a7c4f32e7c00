"""Times contestants in turn, so that a machine whose speed drifts treats them alike."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


class Stopwatch:
    """Adds up the time spent in its `with` blocks."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def __enter__(self) -> "Stopwatch":
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter() - self._start


@dataclass
class Contestant:
    name: str
    run: Callable[[int], Any]  # Takes the number of the copy to work on.
    bytes: int  # Of one copy.
    copies: int = 1
    error: float | None = None  # Of its result, against float64.


@dataclass(frozen=True)
class Result:
    suite: str
    case: str
    contestant: str
    ms: float  # The median of the rounds.
    quartiles_ms: tuple[float, float]
    bytes: int
    error: float | None = None


def summarize(
    suite: str,
    case: str,
    name: str,
    seconds: Sequence[float],
    size: int,
    error: float | None = None,
) -> Result:
    low, median, high = (1e3 * float(x) for x in np.percentile(seconds, [25, 50, 75]))
    return Result(suite, case, name, median, (low, high), size, error)


def race(
    suite: str,
    case: str,
    contestants: Sequence[Contestant],
    rounds: int,
    between_turns: Callable[[], None] = lambda: None,
) -> list[Result]:
    seconds: list[list[float]] = [[] for _ in contestants]
    for _ in range(rounds):
        for entry, times in zip(contestants, seconds, strict=True):
            time.sleep(0.02)  # Lets the last contestant's threads stop spinning.
            if entry.copies > 1:
                entry.run(entry.copies - 1)  # Wakes this one's.
            with Stopwatch() as turn:
                for copy in range(entry.copies):
                    entry.run(copy)
            times.append(turn.seconds / entry.copies)
            between_turns()
    return [
        summarize(suite, case, entry.name, times, entry.bytes, entry.error)
        for entry, times in zip(contestants, seconds, strict=True)
    ]
