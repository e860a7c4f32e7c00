"""tightkv, PyTorch and a plain read, each set up at its best for a workload."""

import dataclasses
import os
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

import tightkv
from tightkv._measure.timing import Contestant
from workload import Shape, Workload, copies_to_pass_the_cpu_cache

# A third more than rounding leaves on normal inputs. A kernel that lost a bit would exceed them.
_MOST_ERROR = {"int8": 0.025, "int4": 0.2, "int3": 0.36, "int2": 0.62}


def copies_for(shape: Shape, bytes_each: int) -> int:
    """Many queries are bound by arithmetic, and take too long to repeat for nothing."""
    return copies_to_pass_the_cpu_cache(bytes_each) if shape.is_step else 1


def checked(work: Workload, entry: Contestant, out: torch.Tensor, format: str) -> Contestant:
    error = work.error(out)
    if not error <= _MOST_ERROR.get(format, 0.02):
        raise RuntimeError(f"{entry.name} is wrong at {work.shape}: its error is {error:.3g}")
    return dataclasses.replace(entry, error=error)


def make_cache(shape: Shape, format: str, isa: str | None = None, **options: Any) -> tightkv.Cache:
    options.setdefault("policy", "keydiff")  # Like the peers, it keeps no scores.
    with mock.patch.dict(os.environ, {"TIGHTKV_ISA": isa} if isa else {}):
        return tightkv.Cache(
            1, shape.kv_heads, shape.dim, format=format, threads=torch.get_num_threads(), **options
        )


def tight(
    work: Workload, format: str, isa: str | None = None, keep: float = 1, scores: bool = False
) -> Contestant:
    """A whole step, as an engine takes it: append, attend, and seal what is due."""
    shape = work.shape
    rope = tightkv.Rope(10_000 ** -(torch.arange(0, shape.dim, 2) / shape.dim))
    cache = make_cache(shape, format, isa, **({"policy": None, "rope": rope} if scores else {}))
    past = shape.tokens - shape.queries

    def fill() -> list[tightkv.Sequence]:
        seqs = [cache.sequence() for _ in range(shape.batch)]
        for seq in seqs:
            seq.append(0, work.k[:past], work.v[:past])
            if keep < 1:
                seq.evict(keep)
        return seqs

    copies = [fill()]
    size = cache.stats().bytes
    copies += [fill() for _ in range(copies_for(shape, size) - 1)]
    q, k, v = (x.repeat(shape.batch, 1, 1) for x in (work.q, work.k[past:], work.v[past:]))
    out = torch.empty_like(q)
    lengths = [shape.queries] * shape.batch

    def run(copy: int) -> None:
        # A few more tokens are no change worth undoing, but a whole chunk is.
        seqs = copies[copy] if shape.is_step else [seq.fork() for seq in copies[copy]]
        cache.attend(0, seqs, q, k, v, lengths, out=out)

    name = (
        f"tightkv {format}" + (f" {isa}" if isa else "") + (f" {keep:.0%} kept" if keep < 1 else "")
    )
    entry = Contestant(name + ", with scores" * scores, run, size, len(copies))
    run(0)
    return entry if keep < 1 else checked(work, entry, out, format)


def pytorch(work: Workload, dtype: torch.dtype) -> Contestant:
    """Attention alone, over a cache that is already in place."""
    shape = work.shape
    q, k, v = (
        x.to(dtype).transpose(0, 1).repeat(shape.batch, 1, 1, 1) for x in (work.q, work.k, work.v)
    )
    size = k.nbytes + v.nbytes
    copies = [(k, v)] + [(k.clone(), v.clone()) for _ in range(copies_for(shape, size) - 1)]
    options: dict[str, Any] = {"is_causal": True, "enable_gqa": True}
    if shape.queries < shape.tokens:
        # A group's heads go on the token axis: up to five times as fast as `enable_gqa`.
        q = q.reshape(shape.batch, shape.kv_heads, -1, shape.dim)
        options = {}
    if 1 < shape.queries < shape.tokens:
        mask = torch.full((shape.queries, shape.tokens), -torch.inf, dtype=dtype)
        mask = mask.triu(shape.tokens - shape.queries + 1)
        options = {"attn_mask": mask.repeat(shape.heads // shape.kv_heads, 1)}

    def run(copy: int) -> torch.Tensor:
        return scaled_dot_product_attention(q, *copies[copy], **options)

    entry = Contestant(f"PyTorch {str(dtype).removeprefix('torch.')}", run, size, len(copies))
    out = run(0)[-1].reshape(shape.heads, shape.queries, shape.dim).transpose(0, 1)
    return checked(work, entry, out, "exact")


def baselines(work: Workload) -> list[Contestant]:
    return [pytorch(work, torch.float32), pytorch(work, torch.bfloat16)]


def plain_read(like: Contestant) -> Contestant:
    """Sums as many bytes, on as many threads. NumPy's memory has huge pages, as tightkv's has."""
    rows = torch.from_numpy(np.ones((like.copies, like.bytes // 4), np.float32)).unbind()
    name = like.name.replace("tightkv", "read as")
    return Contestant(name, lambda copy: rows[copy].sum(), like.bytes, like.copies)
