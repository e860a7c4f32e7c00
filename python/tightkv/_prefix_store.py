"""Finds the pages of prompts that have been computed before."""

import os
import re
import warnings
from dataclasses import dataclass

from numpy.typing import ArrayLike

from tightkv import _convert, _core
from tightkv._cache import Cache
from tightkv._redis import SCHEMES, RedisBackend
from tightkv._sequence import Sequence

DEFAULT_MAX_BYTES = 2_000_000_000
DEFAULT_TIMEOUT = 5.0


class StoreWarning(RuntimeWarning):
    """A prefix store is damaged, full, slow or down, so some tokens will be computed again."""

    __module__ = "tightkv"


@dataclass(frozen=True)
class PrefixStats:
    hits: int
    """Of this object's lookups, those that found tokens."""
    misses: int
    hit_tokens: int
    bytes: int
    """Of all entries, whoever stored them."""


class PrefixStore:
    """The pages of earlier prompts, found by their token ids. Threads may share it.

    Prefixes with different `salt` never match. Trouble with the store is a `StoreWarning` and a
    miss, never an exception or a wrong answer.

    Args:
        url: None for the cache's own memory, a directory, or "redis://host:port/0" for a server
            or any node of a cluster.
        max_bytes: Beyond this, the least recently used prefixes are dropped, tail first.
        timeout: In seconds. A call starts no transfer after this long, and waits no longer for one.
    """

    def __init__(
        self,
        cache: Cache,
        url: str | os.PathLike[str] | None = None,
        *,
        max_bytes: int = DEFAULT_MAX_BYTES,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        if not isinstance(cache, Cache):
            raise TypeError(f"cache is a {type(cache).__name__}; pass a tightkv.Cache")
        max_bytes = _convert.whole("max_bytes", max_bytes, 64)
        if max_bytes < 0:
            raise ValueError(f"max_bytes is {max_bytes}; pass 0 or more")
        timeout = _convert.real("timeout", timeout)
        directory, backend = place_of(url, timeout)
        self._cache = cache
        self._native = _core.PrefixStore(
            cache._native, directory, backend, max_bytes, timeout, _warn
        )

    def put(
        self, token_ids: ArrayLike, seq: Sequence, *, salt: str = "", whole: bool = False
    ) -> int:
        """Stores the tokens that every layer has seen, and returns how many can now be found.

        A sequence that has been evicted from is no prefix, and is stored only if `whole`: as it is,
        with its policy's state, under exactly its token ids.
        """
        if not isinstance(seq, Sequence):
            raise TypeError(f"seq is a {type(seq).__name__}; pass a sequence of the store's cache")
        ids = _convert.integers("token_ids", token_ids)
        return self._native.put(ids, seq._native, _convert.text("salt", salt), bool(whole))

    def get(self, token_ids: ArrayLike, *, salt: str = "", whole: bool = False) -> Sequence:
        """The longest stored prefix, to within a page and short of the last token. It may be empty.

        With `whole`, it is what was stored whole under exactly these ids, or else empty.
        """
        ids = _convert.integers("token_ids", token_ids)
        native = self._native.get(ids, _convert.text("salt", salt), bool(whole))
        return Sequence(self._cache._native, native)

    def pin(self, token_ids: ArrayLike, *, salt: str = "") -> int:
        """Keeps what is now stored of these tokens until `unpin`, and returns how many that is."""
        ids = _convert.integers("token_ids", token_ids)
        return self._native.pin(ids, _convert.text("salt", salt))

    def unpin(self, token_ids: ArrayLike, *, salt: str = "") -> None:
        """Undoes `pin`. The entries then count as just used."""
        self._native.unpin(_convert.integers("token_ids", token_ids), _convert.text("salt", salt))

    def clear(self) -> None:
        """Drops every entry that is not pinned."""
        self._native.clear()

    def stats(self) -> PrefixStats:
        """This object's hits and misses, and the bytes of the whole store."""
        return PrefixStats(*self._native.stats())


def place_of(
    url: str | os.PathLike[str] | None, timeout: float
) -> tuple[str | None, RedisBackend | None]:
    """A directory, a backend, or neither. No message repeats a URL, which may hold a password."""
    if url is None:
        return None, None
    text = _convert.path("url", url)
    # One slash too, since that is what pathlib leaves of a URL.
    match = re.match(r"\s*([A-Za-z][\w+.-]+):/", text)
    if match is None and text:
        return os.path.expanduser(text), None
    if match is None or not text.startswith(tuple(f"{scheme}://" for scheme in SCHEMES)):
        found = "is empty" if match is None else f"starts with {match[0]!r}"
        raise ValueError(
            f"url {found}; pass None, a directory, or a string such as 'redis://host:6379/0'"
        )
    return None, RedisBackend(text, timeout)


def _warn(text: str) -> None:
    warnings.warn(text, StoreWarning, stacklevel=3)
