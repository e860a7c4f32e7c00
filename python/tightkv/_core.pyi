from typing import Any

import numpy as np
from numpy.typing import NDArray

from tightkv._core_ops import *  # noqa: F403

class CacheFull(MemoryError): ...

def isa() -> str: ...
def supported_isas() -> list[str]: ...

class Rope:
    def __init__(self, inv_freq: list[float], interleaved: bool, /) -> None: ...

class Policy:
    def __init__(self, name: str, parameters: dict[str, float], share: str | None) -> None: ...

class LayerOptions:
    def __init__(
        self,
        kv_heads: int,
        head_dim: int,
        value_dim: int | None,
        format: str,
        value_format: str | None,
        recent: int,
        sinks: int | None,
        window: int | None,
        rope: Rope | None,
    ) -> None: ...

class CacheOptions:
    def __init__(
        self,
        layers: list[LayerOptions],
        dtype: str,
        policy: Policy | None,
        budget: int | None,
        shift_sinks: bool,
        threads: int | None,
        max_bytes: int | None,
        identity: str,
    ) -> None: ...

class Sequence:
    def attend(
        self,
        cache: Cache,
        layer: int,
        q: Any,
        k: Any,
        v: Any,
        scale: float | None,
        softcap: float | None,
        sink_logits: NDArray[np.float32] | None,
        return_lse: bool,
        out: Any,
    ) -> Any: ...
    def append(self, layer: int, k: Any, v: Any) -> None: ...
    def length(self, layer: int, /) -> int: ...
    def read(
        self, cache: Cache, layer: int, head: int, /
    ) -> tuple[NDArray[np.int64], NDArray[np.float32], NDArray[np.float32]]: ...
    def fork(self) -> Sequence: ...
    def truncate(self, length: int, /) -> None: ...
    def rollback(self, tokens: int, /) -> None: ...
    def retain(self, layer: int, head: int, positions: NDArray[np.int64], /) -> None: ...
    def evict(
        self, keep: float, share: str | None, scores: list[list[NDArray[np.float32]]] | None
    ) -> None: ...
    def protect(self, positions: NDArray[np.int64], /) -> None: ...
    def scores(self, layer: int, head: int, /) -> NDArray[np.float32]: ...
    def close(self) -> None: ...

class Cache:
    def __init__(self, options: CacheOptions, /) -> None: ...
    def sequence(self) -> Sequence: ...
    def attend(
        self,
        layer: int,
        sequences: list[Sequence],
        q: Any,
        k: Any,
        v: Any,
        lengths: list[int],
        scale: float | None,
        softcap: float | None,
        sink_logits: NDArray[np.float32] | None,
        return_lse: bool,
        out: Any,
    ) -> Any: ...
    def stats(self) -> tuple[int, int, int]: ...
