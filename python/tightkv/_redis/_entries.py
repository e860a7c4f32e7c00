"""The values themselves, which the server may evict at any time.

An entry is a string or, if it is long, a list of its size and then its pieces.
"""

import uuid
from collections.abc import Iterable

from tightkv._redis._server import Command, Server, checked

_PREFIX = "tightkv:entry:"
_PIECE_BYTES = 1_000_000  # Below the least that a server's proto-max-bulk-len can be.
# The volatile-* policies evict only keys that have a lifetime.
_LIFETIME_SECONDS = 10 * 365 * 24 * 3600
_UNFINISHED_SECONDS = 3600


class Entries:
    def __init__(self, server: Server) -> None:
        self._server = server

    def exist(self, keys: list[str]) -> list[bool]:
        counts = checked(self._server.pipeline(("EXISTS", name) for name in _names(keys)))
        return [bool(count) for count in counts]

    def among(self, keys: list[str], *, exist: bool) -> list[str]:
        """Those that exist, or those that do not. It is quickest if there are none."""
        if not keys or self._server.count("EXISTS", _names(keys)) == (0 if exist else len(keys)):
            return []
        return [key for key, found in zip(keys, self.exist(keys), strict=True) if found == exist]

    def sizes(self, keys: list[str]) -> dict[str, int]:
        """Of those that exist."""
        lengths = self._server.pipeline(("STRLEN", name) for name in _names(keys))
        sizes = dict(zip(keys, lengths, strict=True))
        lists = [key for key, size in sizes.items() if isinstance(size, Exception)]
        heads = self._server.pipeline(("LINDEX", name, 0) for name in _names(lists))
        for key, head in zip(lists, heads, strict=True):
            sizes[key] = int(head) if isinstance(head, bytes) and head.isdigit() else 0
        return {key: size for key, size in sizes.items() if size}

    def read(self, keys: list[str]) -> list[bytes | None]:
        values = dict(zip(keys, self._server.get_all(_names(keys)), strict=True))
        others = [key for key, value in values.items() if value is None]
        lists = self._server.pipeline(("LRANGE", name, 1, -1) for name in _names(others))
        for key, pieces in zip(others, lists, strict=True):
            if pieces:  # A value of any other type reads as a damaged one.
                values[key] = b"" if isinstance(pieces, Exception) else b"".join(pieces)
        return [values[key] for key in keys]

    def start_of(self, key: str, count: int) -> bytes:
        """An entry's first bytes, up to a piece of them. It is empty if the entry is gone."""
        name = _PREFIX + key
        replies = self._server.pipeline([("GETRANGE", name, 0, count - 1), ("LINDEX", name, 1)])
        return next((reply[:count] for reply in replies if isinstance(reply, bytes)), b"")

    def write(self, values: dict[str, bytes]) -> dict[str, Exception]:
        """Returns the error for each that was refused."""
        short = [key for key, value in values.items() if len(value) <= _PIECE_BYTES]
        sets = (("SET", _PREFIX + key, values[key], "EX", _LIFETIME_SECONDS) for key in short)
        replies = dict(zip(short, self._server.pipeline(sets), strict=True))
        for key, value in values.items():
            if key not in replies:
                replies[key] = self._write_in_pieces(_PREFIX + key, value)
        return {key: reply for key, reply in replies.items() if isinstance(reply, Exception)}

    def erase(self, keys: list[str]) -> None:
        if keys:
            self._server.count("DEL", _names(keys))

    def renew(self, pinned: dict[str, bool]) -> None:
        """Tells the server that these were used, and which of them it should keep."""
        commands = (
            ("PERSIST", _PREFIX + key) if keep else ("EXPIRE", _PREFIX + key, _LIFETIME_SECONDS)
            for key, keep in pinned.items()
        )
        checked(self._server.pipeline(commands))

    def scan(self, position: str) -> tuple[list[str], str]:
        """Some keys, and where to go on. The first position is "0 0", and the last is empty."""
        node, cursor = map(int, position.split())
        primaries = self._server.primaries()
        if node >= len(primaries):
            return [], ""
        cursor, names = primaries[node].scan(cursor, match=_PREFIX + "[0-9a-f]" * 32, count=1000)
        node += cursor == 0
        keys = [name.decode().removeprefix(_PREFIX) for name in names]
        return keys, f"{node} {cursor}" if node < len(primaries) else ""

    def _write_in_pieces(self, name: str, value: bytes) -> Exception | None:
        """The entry appears whole, by renaming. Braces put both names in one slot of a cluster."""
        unfinished = f"{{{name}}}:{uuid.uuid4().hex}"
        commands: list[Command] = [
            ("RPUSH", unfinished, len(value)),
            ("EXPIRE", unfinished, _UNFINISHED_SECONDS),
        ]
        # RPUSHX adds nothing to a list that has been evicted meanwhile.
        for start in range(0, len(value), _PIECE_BYTES):
            commands.append(("RPUSHX", unfinished, value[start : start + _PIECE_BYTES]))
        replies = self._server.pipeline(commands)
        error = next((reply for reply in replies if isinstance(reply, Exception)), None)
        if error is None:
            self._server.pipeline(
                [("RENAME", unfinished, name), ("EXPIRE", name, _LIFETIME_SECONDS)]
            )
        else:
            self._server.client.delete(unfinished)
        return error


def _names(keys: Iterable[str]) -> list[str]:
    return [_PREFIX + key for key in keys]
