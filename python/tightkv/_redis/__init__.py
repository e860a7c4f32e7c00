"""A PrefixStore's entries in Redis or Valkey: one server, or a cluster."""

from tightkv._redis._backend import RedisBackend
from tightkv._redis._server import SCHEMES

__all__ = ["SCHEMES", "RedisBackend"]
