"""A paged, quantized KV cache that attends straight from its compressed pages."""

from tightkv import _core, ops
from tightkv._cache import Cache, Stats
from tightkv._core import CacheFull, SnapshotError, isa, supported_isas
from tightkv._options import Policy, Rope
from tightkv._policy_function import LayerTokens
from tightkv._prefix_store import PrefixStats, PrefixStore, StoreWarning
from tightkv._sequence import Sequence

__version__ = _core.VERSION

__all__ = [
    "Cache",
    "CacheFull",
    "LayerTokens",
    "Policy",
    "PrefixStats",
    "PrefixStore",
    "Rope",
    "Sequence",
    "SnapshotError",
    "Stats",
    "StoreWarning",
    "isa",
    "ops",
    "supported_isas",
]
