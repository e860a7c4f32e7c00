"""Calls index.lua, whose steps are atomic however many clients there are and whichever dies."""

from collections.abc import Iterable
from importlib import resources
from itertools import chain
from typing import Any, NamedTuple

from tightkv._redis._server import Server

_SCRIPT = resources.files(__package__).joinpath("index.lua").read_bytes()
_NAMES = ("used", "sizes", "pins", "pin-counts", "counters")
_MOST_KEYS = 1000  # Of one step, during which the server answers nobody else.


class Standing(NamedTuple):
    known: bool
    pinned: bool


class Index:
    def __init__(self, server: Server) -> None:
        self._server = server

    def record(self, sizes: dict[str, int]) -> None:
        """New keys count as the least recently used."""
        if sizes:
            self._run("record", *chain(*sizes.items()))

    def record_scanned(self, sizes: dict[str, int], position: str, next_position: str) -> None:
        self._run("record_scanned", position, next_position, *chain(*sizes.items()))

    def forget(self, keys: list[str]) -> None:
        self._run("forget", *keys)

    def touch(self, keys: list[str]) -> dict[str, Standing]:
        states = zip(keys, self._run("touch", *keys), strict=True)
        return {key: Standing(bool(known), bool(pinned)) for key, (known, pinned) in states}

    def pin(self, name: str, keys: list[str]) -> list[str]:
        """Returns the keys that the pin had before."""
        return _text(self._run("pin", name, " ".join(keys)).split())

    def state(self) -> tuple[int, str]:
        """The bytes counted, and where the scan for more entries goes on, if it is not over."""
        total, position = self._run("state")
        return max(total, 0), position.decode()

    def oldest(self, size: int, spared: Iterable[str] = ()) -> list[str]:
        """Unpinned keys of that many bytes together, or as many as one step takes."""
        return _text(self._run("oldest", size, _MOST_KEYS, " ".join(spared)))

    def sample(self, count: int) -> list[str]:
        """About so many keys. Every key comes up in turn, whichever client asks."""
        return _text(self._run("sample", count)[::2])

    def page(self, cursor: int) -> tuple[list[str], int]:
        """Some keys, and the next cursor. The first and the last are 0."""
        cursor, sizes = self._server.client.hscan(self._key("sizes"), cursor, count=_MOST_KEYS)
        return _text(sizes), cursor

    def _key(self, name: str) -> str:
        """Braces keep a script's keys in one slot of a cluster."""
        return f"{{tightkv}}:{name}" if self._server.is_sharded else f"tightkv:{name}"

    def _run(self, operation: str, *arguments: object) -> Any:
        keys = map(self._key, _NAMES)
        return self._server.client.eval(_SCRIPT, len(_NAMES), *keys, operation, *arguments)


def _text(keys: Iterable[bytes]) -> list[str]:
    return [key.decode() for key in keys]
