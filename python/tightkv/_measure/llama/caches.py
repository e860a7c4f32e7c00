"""The KV caches that llama.cpp can be given."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class CacheKind:
    name: str
    type: str = "f16"  # As for llama.cpp's -ctk and -ctv.
    flash_attention: bool = True
    format: str | None = None  # tightkv's, or None for llama.cpp's own cache.
    may_skip: bool = True  # Values, if the format does by default.
    store: Path | None = None
    working_set: float = 1


F16 = CacheKind("stock f16, -fa on")
F16_UNFUSED = CacheKind("stock f16, -fa off", flash_attention=False)
Q8_0 = CacheKind("stock q8_0", type="q8_0")
Q4_0 = CacheKind("stock q4_0", type="q4_0")


def tight(format: str, store: Path | None = None) -> CacheKind:
    return CacheKind(f"tightkv {format}", format=format, store=store)
