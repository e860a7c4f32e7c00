"""Waits only so long for work that nothing can interrupt, such as a slow name lookup."""

import threading
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")


class TimeLimit:
    """Its threads are Python's daemons. One of the core's would crash an interpreter that exits."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._abandoned: threading.Thread | None = None

    def run(self, work: Callable[[], _Result]) -> _Result:
        """Returns `work()`, or raises TimeoutError and leaves it running.

        Until it then ends, all further work is refused at once, so that threads do not pile up.
        """
        results: list[_Result] = []
        errors: list[Exception] = []

        def attempt() -> None:
            try:
                results.append(work())
            except Exception as error:
                errors.append(error)

        if self._abandoned is None or not self._abandoned.is_alive():
            thread = threading.Thread(target=attempt, name="tightkv-time-limit", daemon=True)
            thread.start()
            thread.join(self._seconds)
            if errors:
                raise errors.pop()  # Left in the list, it would keep the callers' frames alive.
            if results:
                return results[0]
            self._abandoned = thread
        raise TimeoutError(f"no answer within {self._seconds:g} s; check it, or raise timeout")
