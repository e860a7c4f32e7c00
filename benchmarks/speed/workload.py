"""One layer's attention problem, and its right answer."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

CHECKED_QUERIES = 4
_MOST_COPIES = 1024


def copies_to_pass_the_cpu_cache(bytes_each: int) -> int:
    """A model's layers take turns, so none is in the CPU's cache when its turn comes."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    largest = max((int(path.read_text().strip("K\n")) << 10 for path in sizes), default=0)
    return min(math.ceil(max(4 * largest, 128 << 20) / bytes_each), _MOST_COPIES)


@dataclass(frozen=True)
class Shape:
    tokens: int  # In the cache, the queries' own included.
    queries: int = 1
    heads: int = 32
    kv_heads: int = 8
    dim: int = 128
    batch: int = 1

    @property
    def is_step(self) -> bool:
        """Of decoding, with or without a draft."""
        return self.queries <= 16


LARGE_STEP = Shape(tokens=16_384)
SHAPES = {
    "large step": LARGE_STEP,
    "small step": Shape(tokens=8_192, heads=9, kv_heads=3, dim=64),
    "prompt chunk": Shape(tokens=4_096, queries=512),
}


class Workload:
    """N(0,1) float16 values, as [tokens, heads, dim]. Every sequence of a batch holds the same."""

    def __init__(self, shape: Shape) -> None:
        generator = torch.Generator().manual_seed(0)

        def normal(tokens: int, heads: int) -> torch.Tensor:
            return torch.randn(tokens, heads, shape.dim, generator=generator).half()

        self.shape = shape
        self.q = normal(shape.queries, shape.heads)
        self.k = normal(shape.tokens, shape.kv_heads)
        self.v = normal(shape.tokens, shape.kv_heads)

    @cached_property
    def _expected(self) -> torch.Tensor:
        shape = self.shape
        q = self.q[-CHECKED_QUERIES:].double().unflatten(1, (shape.kv_heads, -1))
        hidden = torch.ones(len(q), shape.tokens, dtype=torch.bool).triu(shape.tokens - len(q) + 1)
        heads = []
        for head in range(shape.kv_heads):
            logits = q[:, head] @ self.k[:, head].double().T * shape.dim**-0.5
            weights = logits.masked_fill(hidden[:, None], -torch.inf).softmax(-1)
            heads.append(weights @ self.v[:, head].double())
        return torch.cat(heads, 1)

    def error(self, out: torch.Tensor) -> float:
        """The relative L2 distance of the last few queries' output from float64 attention."""
        expected = self._expected
        return float((out[-len(expected) :].double() - expected).norm() / expected.norm())
