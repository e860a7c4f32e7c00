"""A PrefixStore's entries in Redis or Valkey. The methods are those of C++'s PrefixBackend."""

from typing import Any
from urllib.parse import urlsplit

from tightkv._time_limit import TimeLimit

# The scheme that redis-py knows for each of ours.
SCHEMES = {
    "redis": "redis",
    "rediss": "rediss",
    "valkey": "redis",
    "valkeys": "rediss",
    "unix": "unix",
}

_ENTRY = "tightkv:entry:"

# Scripts keep the index and its total in step, however many clients there are and whichever dies.
_PRELUDE = f"""
local entry, used, sizes, pins, counters =
  '{_ENTRY}', 'tightkv:used', 'tightkv:sizes', 'tightkv:pins', 'tightkv:counters'
local function resize(key, size)
  local old = tonumber(redis.call('HGET', sizes, key)) or 0
  if size > 0 then redis.call('HSET', sizes, key, size) else redis.call('HDEL', sizes, key) end
  return redis.call('HINCRBY', counters, 'bytes', size - old)
end
local function erase(key)
  redis.call('UNLINK', entry .. key)
  redis.call('ZREM', used, key)
  return resize(key, 0)
end
"""

# Also enters new entries in the index, and removes from it those that the server has evicted.
_TOUCH = """
local now = redis.call('HINCRBY', counters, 'clock', #ARGV)
for i, key in ipairs(ARGV) do
  local size = redis.call('STRLEN', entry .. key)
  if size > 0 then
    resize(key, size)
    redis.call('ZADD', used, now - i + 1, key)
  else
    erase(key)
  end
end
"""

_ERASE = "for _, key in ipairs(ARGV) do erase(key) end"

_TRIM = """
local limit, bytes = tonumber(ARGV[1]), tonumber(redis.call('HGET', counters, 'bytes')) or 0
if bytes <= limit then return bytes end
local pinned, passed = {}, 0
for _, keys in ipairs(redis.call('HVALS', pins)) do
  for key in string.gmatch(keys, '%x+') do pinned[key] = true end
end
while bytes > limit do
  local key = redis.call('ZRANGE', used, passed, passed)[1]
  if not key then break end
  if pinned[key] then passed = passed + 1 else bytes = erase(key) end
end
return bytes
"""

_Command = tuple[str | int | bytes, ...]


class RedisBackend:
    """Every failure is an OSError that names the server, and never its password."""

    def __init__(self, url: str, timeout: float) -> None:
        self._server, self._client = _connect(url, timeout)
        # Socket timeouts cover neither a slow name lookup nor a reply that trickles in.
        self._limit = TimeLimit(timeout)

    def contains(self, keys: list[str]) -> list[bool]:
        return [bool(count) for count in self._pipeline([("EXISTS", _ENTRY + k) for k in keys])]

    def read(self, keys: list[str]) -> list[bytes | None]:
        # Unlike GET, MGET takes a value of the wrong type for a missing one.
        values: list[bytes | None] = self._pipeline([("MGET", *(_ENTRY + k for k in keys))])[0]
        return values

    def write(self, keys: list[str], values: list[bytes]) -> None:
        sets = [("SET", _ENTRY + key, value) for key, value in zip(keys, values, strict=True)]
        self._pipeline([*sets, _script(_TOUCH, *keys)], atomic=True)

    def erase(self, keys: list[str]) -> None:
        self._pipeline([_script(_ERASE, *keys)])

    def touch(self, keys: list[str]) -> None:
        self._pipeline([_script(_TOUCH, *keys)])

    def pin(self, name: str, keys: list[str]) -> None:
        pin = ("HSET", "tightkv:pins", name, " ".join(keys))
        self._pipeline([pin if keys else ("HDEL", "tightkv:pins", name)])

    def trim(self, max_bytes: int) -> int:
        return max(int(self._pipeline([_script(_TRIM, max_bytes)])[0]), 0)

    def _pipeline(self, commands: list[_Command], atomic: bool = False) -> list[Any]:
        """Sends the commands in one round trip, and returns their replies."""

        def send() -> list[Any]:
            pipeline = self._client.pipeline(transaction=atomic)
            for command in commands:
                pipeline.execute_command(*command)
            return list(pipeline.execute())

        try:
            return self._limit.run(send)
        except Exception as error:  # What is not Redis can make its client raise anything.
            error.__traceback__ = None  # It may be in a cycle, which would hold callers' pages.
            # redis-py quotes a command that fails, value and all.
            reason = str(error).rpartition("caused error: ")[2][:200] or type(error).__name__
        raise OSError(f"Redis at {self._server} failed: {reason}")


def _script(body: str, *arguments: str | int) -> _Command:
    return "EVAL", _PRELUDE + body, 0, *arguments


def _connect(url: str, timeout: float) -> tuple[str, Any]:
    """The server's address, and a client that connects when it is first used."""
    try:
        import redis
        from redis.backoff import NoBackoff
        from redis.retry import Retry
    except ModuleNotFoundError:
        raise ModuleNotFoundError(
            "a store in Redis needs redis-py; run: pip install 'tightkv[redis]'", name="redis"
        ) from None

    scheme, _, rest = url.partition("://")
    try:
        parts = urlsplit(url)
        if "@" not in parts.path + parts.query + parts.fragment:
            client = redis.Redis.from_url(
                f"{SCHEMES[scheme]}://{rest}",
                socket_timeout=timeout,
                socket_connect_timeout=timeout,
                retry=Retry(NoBackoff(), 0),
            )
            return parts.netloc.rpartition("@")[2] + parts.path, client
    except ValueError:
        pass  # Raising out here keeps its message, which may quote a password, out of tracebacks.
    raise ValueError(
        f"the {scheme} URL is malformed; write {scheme}://[user:password@]host[:port][/database], "
        "and percent-encode any special characters in the password"
    )
