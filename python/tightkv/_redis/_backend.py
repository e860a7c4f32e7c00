"""The methods of C++'s PrefixBackend.

The entries are the truth, and the index follows them. It may list one that the server has evicted,
until a sample finds that out. It lacks one only while it is being made anew.
"""

import functools
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from tightkv._redis._entries import Entries
from tightkv._redis._index import Index
from tightkv._redis._server import Server
from tightkv._time_limit import TimeLimit

_Result = TypeVar("_Result")

_NO_LIMIT = 2**63  # `stats` trims to more than this, and `clear` to 0.
_CHECKED_PER_WRITE = 4  # Keys of the index, for each entry. It bounds the share of evicted ones.
_CHECKED_FOR_STATS = 500


class RedisBackend:
    """Every failure is an OSError that names the server, and never its password."""

    def __init__(self, url: str, timeout: float) -> None:
        self._server = Server(url, timeout)
        self._entries, self._index = Entries(self._server), Index(self._server)
        self._timeout = timeout
        # Socket timeouts cover neither a slow name lookup nor a reply that trickles in.
        self._limit = TimeLimit(timeout)
        self._this_thread = threading.local()

    def contains(self, keys: list[str]) -> list[bool]:
        self._this_thread.prompt = keys  # A put asks first, and must not make room from these.
        return self._guarded(lambda: self._entries.exist(keys))

    def read(self, keys: list[str]) -> list[bytes | None]:
        return self._guarded(lambda: self._entries.read(keys))

    def write(self, keys: list[str], values: list[bytes]) -> None:
        prompt = getattr(self._this_thread, "prompt", [])
        spared = prompt if keys[0] in prompt else keys
        self._guarded(lambda: self._write(dict(zip(keys, values, strict=True)), spared))

    def erase(self, keys: list[str]) -> None:
        self._guarded(lambda: self._erase(keys))

    def touch(self, keys: list[str]) -> None:
        self._guarded(lambda: self._touch(keys))

    def pin(self, name: str, keys: list[str]) -> None:
        self._guarded(lambda: self._touch(self._index.pin(name, keys) + keys))

    def trim(self, max_bytes: int) -> int:
        """It goes in steps, so that what is done by the timeout stays done."""
        deadline = time.monotonic() + self._timeout

        def step(work: Callable[..., _Result], *arguments: int) -> _Result:
            if time.monotonic() > deadline:
                raise OSError(
                    f"Redis at {self._server.address} has more entries than can be gone through "
                    f"within the timeout of {self._timeout:g} s; call again, or raise timeout"
                )
            return self._guarded(lambda: work(*arguments))

        total, all_counted = step(self._count_some)
        while not all_counted and not 0 < max_bytes < _NO_LIMIT:
            total, all_counted = step(self._count_some)
        if max_bytes >= _NO_LIMIT and step(self._check_sample, _CHECKED_FOR_STATS):
            cursor = step(self._check_page, 0)
            while cursor:
                cursor = step(self._check_page, cursor)
            total, _ = step(self._index.state)
        while total > max_bytes and step(self._erase_oldest, total - max_bytes):
            total, _ = step(self._index.state)
        return total

    def sizes(self) -> dict[str, int]:
        """Of all entries, by key."""
        sizes: dict[str, int] = {}
        position = "0 0"
        while position:
            keys, position = self._guarded(functools.partial(self._entries.scan, position))
            sizes |= self._guarded(functools.partial(self._entries.sizes, keys))
        return sizes

    def start_of(self, key: str, count: int) -> bytes:
        return self._guarded(lambda: self._entries.start_of(key, count))

    def _write(self, values: dict[str, bytes], spared: list[str]) -> None:
        self._check_sample(_CHECKED_PER_WRITE * len(values))
        # The index comes first, so that a writer that dies leaves no entry which it lacks.
        self._index.record({key: len(value) for key, value in values.items()})
        self._index.touch(list(values))
        room = 0
        while refused := self._entries.write(values):
            values = {key: values[key] for key in refused}
            room = max(2 * room, sum(map(len, values.values())))
            full = all(map(self._server.is_out_of_memory, refused.values()))
            if not full or not self._erase_oldest(room, spared):
                self._forget(list(values))
                raise refused.popitem()[1]

    def _touch(self, keys: list[str]) -> None:
        standings = self._index.touch(keys)
        if unknown := [key for key, standing in standings.items() if not standing.known]:
            self._index.record(self._entries.sizes(unknown))
            standings = self._index.touch(keys)
        self._entries.renew({key: standing.pinned for key, standing in standings.items()})

    def _erase(self, keys: list[str]) -> None:
        self._entries.erase(keys)
        self._forget(keys)

    def _erase_oldest(self, size: int, spared: list[str] | None = None) -> bool:
        """Says whether there were any."""
        keys = self._index.oldest(size, spared or ())
        self._erase(keys)
        return bool(keys)

    def _forget(self, keys: list[str]) -> None:
        if keys:
            self._index.forget(keys)
            # Another client may have stored one again meanwhile.
            self._index.record(self._entries.sizes(self._entries.among(keys, exist=True)))

    def _check_sample(self, count: int) -> bool:
        """Says whether any of them had been evicted."""
        evicted = self._entries.among(self._index.sample(count), exist=False)
        self._forget(evicted)
        return bool(evicted)

    def _check_page(self, cursor: int) -> int:
        keys, cursor = self._index.page(cursor)
        self._forget(self._entries.among(keys, exist=False))
        return cursor

    def _count_some(self) -> tuple[int, bool]:
        """The bytes counted so far, and whether those are all."""
        total, position = self._index.state()
        if position:
            keys, next_position = self._entries.scan(position)
            self._index.record_scanned(self._entries.sizes(keys), position, next_position)
            total, position = self._index.state()
        return total, not position

    def _guarded(self, work: Callable[[], _Result]) -> _Result:
        try:
            return self._limit.run(work)
        except Exception as error:  # What is not Redis can make its client raise anything.
            error.__traceback__ = None  # It may be in a cycle, which would hold callers' pages.
            # redis-py quotes a command that fails, value and all.
            reason = str(error).rpartition("caused error: ")[2][:200] or type(error).__name__
        raise OSError(f"Redis at {self._server.address} failed: {reason}")
