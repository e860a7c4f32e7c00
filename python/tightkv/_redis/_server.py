"""One server or a cluster, behind the same calls."""

import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

# The scheme that redis-py knows for each of ours.
SCHEMES = {
    "redis": "redis",
    "rediss": "rediss",
    "valkey": "redis",
    "valkeys": "rediss",
    "unix": "unix",
}

Command = tuple[str | int | bytes, ...]


class Server:
    """It connects when it is first used, and learns then whether the URL leads to a cluster."""

    def __init__(self, url: str, timeout: float) -> None:
        try:
            import redis
            from redis.backoff import NoBackoff
            from redis.retry import Retry
        except ModuleNotFoundError:
            raise ModuleNotFoundError(
                "a store in Redis needs redis-py; run: pip install 'tightkv[redis]'", name="redis"
            ) from None

        self._redis = redis
        scheme, _, rest = url.partition("://")
        self._url = f"{SCHEMES[scheme]}://{rest}"
        self._options: dict[str, Any] = {
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
        }
        if SCHEMES[scheme] == "rediss":
            self._options["ssl_check_hostname"] = True  # redis-py has not always done so itself.
        # A cluster's client tries again after it has looked up where a slot has moved.
        self._cluster_retry = Retry(NoBackoff(), 1)
        self._client: Any = None
        self._is_sharded = False
        try:
            parts = urlsplit(url)
            if "@" not in parts.path + parts.query + parts.fragment:
                self._first_node: Any = redis.Redis.from_url(
                    self._url, retry=Retry(NoBackoff(), 0), **self._options
                )
                self.address = parts.netloc.rpartition("@")[2] + parts.path
                return
        except ValueError:
            pass  # Raising out here keeps its message, which may quote a password, out of sight.
        raise ValueError(
            f"the {scheme} URL is malformed; write "
            f"{scheme}://[user:password@]host[:port][/database], "
            "and percent-encode any special characters in the password"
        )

    @property
    def client(self) -> Any:
        if self._client is None:
            self._client = self._connect()
        return self._client

    @property
    def is_cluster(self) -> bool:
        return self.client is not self._first_node

    @property
    def is_sharded(self) -> bool:
        """Whether a command's keys must share a slot: in a cluster, or behind a proxy for one."""
        return self.is_cluster or self._is_sharded

    def count(self, command: str, names: list[str]) -> int:
        """For EXISTS and DEL."""
        groups = [[name] for name in names] if self.is_sharded else [names]
        return int(sum(checked(self.pipeline((command, *group) for group in groups))))

    def pipeline(self, commands: Iterable[Command]) -> list[Any]:
        """Sends the commands together. A command that is refused has its error for a reply."""
        pipeline = self.client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        replies = list(pipeline.execute(raise_on_error=False))
        for reply in replies:
            if isinstance(reply, Exception) and not isinstance(reply, self._redis.ResponseError):
                raise reply
        return replies

    def is_out_of_memory(self, reply: object) -> bool:
        return isinstance(reply, self._redis.exceptions.OutOfMemoryError)

    def get_all(self, names: list[str]) -> list[bytes | None]:
        """Unlike GET, MGET takes a value of the wrong type for a missing one."""
        if not self.is_sharded:
            return list(self.client.mget(names))
        return [value for [value] in checked(self.pipeline(("MGET", name) for name in names))]

    def primaries(self) -> list[Any]:
        """A client for each server that holds keys, in a fixed order."""
        if not self.is_cluster:
            return [self.client]
        nodes = sorted(self.client.get_primaries(), key=lambda node: node.name)
        return [self.client.get_redis_connection(node) for node in nodes]

    def _connect(self) -> Any:
        try:
            self._first_node.execute_command("CLUSTER", "INFO")
        except self._redis.ResponseError:
            try:
                self._first_node.eval("return 0", 2, "tightkv:used", "tightkv:sizes")
            except self._redis.ResponseError as error:
                self._is_sharded = (
                    re.search("(?i)slot|shard|same node|forwarded", str(error)) is not None
                )
            return self._first_node
        return self._redis.RedisCluster.from_url(
            self._url, require_full_coverage=False, retry=self._cluster_retry, **self._options
        )


def checked(replies: list[Any]) -> list[Any]:
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies
