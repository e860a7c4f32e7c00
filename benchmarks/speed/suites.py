"""What is measured on a single layer. Each suite yields one case's results at a time."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

import onnx_runtime
import tightkv
from contestants import baselines, make_cache, plain_read, tight
from tightkv._measure.timing import (
    Contestant,
    Result,
    Stopwatch,
    race,
    summarize,
)
from workload import LARGE_STEP, SHAPES, Shape, Workload, copies_to_pass_the_cpu_cache

Cases = Iterator[list[Result]]


def _few(rounds: int) -> int:
    """For cases that take a good part of a second."""
    return max(1, rounds // 3)


def shapes(rounds: int) -> Cases:
    for name, shape in SHAPES.items():
        work = Workload(shape)
        decoding = shape.queries == 1
        formats = ["exact", "int8", "int4", *(["int3", "int2"] if decoding else [])]
        entries = [tight(work, format) for format in formats]
        entries += [tight(work, "int4", scores=True)]
        if decoding:
            entries += [plain_read(entry) for entry in entries[1:3]]
        for isa in tightkv.supported_isas():
            if isa not in (tightkv.isa(), "scalar"):
                entries += [tight(work, format, isa) for format in ("int8", "int4")]
        entries = baselines(work) + entries + onnx_runtime.contestants(work)
        yield race("shapes", name, entries, rounds if decoding else _few(rounds))


def _against_peers(suite: str, case: str, shape: Shape, rounds: int) -> list[Result]:
    work = Workload(shape)
    entries = baselines(work) + [tight(work, format) for format in ("exact", "int8", "int4")]
    return race(suite, case, entries + onnx_runtime.contestants(work), rounds)


def context(rounds: int) -> Cases:
    for tokens in (256, 1024, 4096, 13_107, 32_768, 131_072):
        yield _against_peers(
            "context", str(tokens), replace(LARGE_STEP, tokens=tokens), _few(rounds)
        )


def batch(rounds: int) -> Cases:
    for size in (1, 2, 4, 8, 16, 32):
        yield _against_peers("batch", str(size), Shape(tokens=2048, batch=size), _few(rounds))


def heads(rounds: int) -> Cases:
    for query_heads, kv_heads, dim in [
        (8, 8, 64),
        (32, 4, 64),
        (8, 8, 128),
        (16, 1, 128),
        (8, 4, 256),
        (32, 8, 96),
    ]:
        shape = Shape(tokens=16_384, heads=query_heads, kv_heads=kv_heads, dim=dim)
        yield _against_peers("heads", f"{query_heads}/{kv_heads} of {dim}", shape, _few(rounds))


def drafts(rounds: int) -> Cases:
    for queries in (2, 4, 8, 16):
        shape = replace(LARGE_STEP, queries=queries)
        yield _against_peers("drafts", f"{queries} queries", shape, _few(rounds))


def steps(rounds: int) -> Cases:
    """Times each of the same 256 steps many times over, so that its median leaves out the noise."""
    work = Workload(replace(LARGE_STEP, tokens=2048, queries=256))
    inputs = list(zip(*(x[:256, None] for x in (work.q, work.k, work.v)), strict=True))
    out = torch.empty_like(inputs[0][0])
    for format in ("int8", "int4"):
        cache = make_cache(work.shape, format)
        start = cache.sequence()
        start.append(0, work.k[:-256], work.v[:-256])
        start.attend(0, work.q, work.k[-256:], work.v[-256:])
        size, seconds = cache.stats().bytes, np.zeros((len(inputs), rounds))
        for turn in range(rounds):
            seq = start.fork()
            seq.attend(0, *inputs[0])  # Gives the fork its own last pages.
            for index, step in enumerate(inputs):
                with Stopwatch() as watch:
                    seq.attend(0, *step, out=out)
                seconds[index, turn] = watch.seconds
        ranked = seconds[np.argsort(np.median(seconds, axis=1))]
        yield [
            summarize("steps", format, name, times, size)
            for name, times in [("median step", ranked[128]), ("slowest step", ranked[-1])]
        ]


def prompt(rounds: int) -> Cases:
    work = Workload(Shape(tokens=4096, queries=4096))
    entries = baselines(work) + [tight(work, format) for format in ("int8", "int4")]
    yield race("prompt", "4096 tokens", entries, _few(rounds))


def append(rounds: int) -> Cases:
    work = Workload(Shape(tokens=4096))
    source = torch.stack([work.k, work.v])
    sources = [source.clone() for _ in range(copies_to_pass_the_cpu_cache(source.nbytes))]
    targets = [each.clone() for each in sources]

    def appender(format: str) -> Contestant:
        cache = make_cache(work.shape, format)
        return Contestant(
            f"tightkv {format}",
            lambda i: cache.sequence().append(0, *sources[i]),
            source.nbytes,
            len(sources),
        )

    copy = Contestant(
        "memory copy", lambda i: targets[i].copy_(sources[i]), source.nbytes, len(sources)
    )
    yield race("append", "4096 tokens", [copy, appender("int8"), appender("int4")], rounds)


def eviction(rounds: int) -> Cases:
    work = Workload(LARGE_STEP)
    yield race(
        "eviction", "large step", [tight(work, "int4"), tight(work, "int4", keep=0.25)], rounds
    )


def removal(rounds: int) -> Cases:
    """Closes a gap of 100 tokens in the middle of a context, and then decodes."""
    work = Workload(LARGE_STEP)
    shape = work.shape
    rope = tightkv.Rope(10_000 ** -(torch.arange(0, shape.dim, 2) / shape.dim))
    cache = make_cache(shape, "int4", rope=rope)

    def filled() -> tightkv.Sequence:
        seq = cache.sequence()
        seq.append(0, work.k, work.v)
        return seq

    def cut(seq: tightkv.Sequence) -> tightkv.Sequence:
        seq.remove(shape.tokens // 2 + 10, shape.tokens // 2 + 110, close_gap=True)
        return seq

    whole = filled()
    size = cache.stats().bytes
    copies = copies_to_pass_the_cpu_cache(size)
    appending = Contestant("append them all", lambda _: filled(), size)
    removing = Contestant("fork, and remove", lambda _: cut(whole.fork()), size)
    yield race("removal", "edit", [appending, removing], rounds)

    def decoder(name: str, seqs: list[tightkv.Sequence]) -> Contestant:
        step = work.q, work.k[:1], work.v[:1]
        return Contestant(name, lambda i: seqs[i].attend(0, *step), size, copies)

    before = decoder("decode, as appended", [filled() for _ in range(copies)])
    after = decoder("decode, after the removal", [cut(filled()) for _ in range(copies)])
    yield race("removal", "step", [before, after], rounds)


def scale(rounds: int) -> Cases:
    """Ten times the tokens in one sequence, and ten times the sequences, with 8/2 heads of 64."""
    chunk = Workload(Shape(tokens=10_000, heads=8, kv_heads=2, dim=64))

    def filler(sequences: int, tokens: int) -> Contestant:
        cache = make_cache(chunk.shape, "int4")
        step = [x[:1].expand(sequences, -1, -1) for x in (chunk.q, chunk.k, chunk.v)]

        def run(_: int) -> int:
            seqs = [cache.sequence() for _ in range(sequences)]
            for seq in seqs:
                for start in range(0, tokens, len(chunk.k)):
                    seq.append(0, chunk.k[: tokens - start], chunk.v[: tokens - start])
            cache.attend(0, seqs, step[0], step[1], step[2], [1] * sequences)
            return cache.stats().bytes

        return Contestant(f"fill {sequences:,} x {tokens:,}", run, run(0))

    lengths = (100_000, 1_000_000)
    yield race("scale", "tokens", [filler(1, tokens) for tokens in lengths], _few(rounds))
    yield race("scale", "sequences", [filler(n, 256) for n in (1000, 10_000)], _few(rounds))
    works = [Workload(replace(chunk.shape, tokens=tokens)) for tokens in lengths]
    decoders = [replace(tight(w, "int4"), name=f"step at {w.shape.tokens:,}") for w in works]
    yield race("scale", "steps", decoders, rounds)


def budget(rounds: int) -> Cases:
    """One long stream, token by token. Each stretch's mean includes its evictions."""
    del rounds
    shape, limit, stretch = replace(LARGE_STEP, tokens=2048), 2048, 2500
    generator = torch.Generator().manual_seed(0)

    def random_steps(count: int) -> Iterator[tuple[torch.Tensor, ...]]:
        sizes = (shape.heads, shape.kv_heads, shape.kv_heads)
        return zip(
            *(torch.randn(count, 1, n, shape.dim, generator=generator).unbind() for n in sizes),
            strict=True,
        )

    def feed(cache: tightkv.Cache, seq: tightkv.Sequence, count: int) -> tuple[float, int]:
        """Seconds per token, and the most bytes held."""
        inputs, most = list(random_steps(count)), 0
        with Stopwatch() as watch:
            for step in inputs:
                seq.attend(0, *step)
                most = max(most, cache.stats().bytes)
        return watch.seconds / count, most

    def report(name: str, stretches: list[tuple[float, int]]) -> Result:
        seconds, sizes = zip(*stretches, strict=True)
        return summarize("budget", f"{limit} tokens", name, seconds, max(sizes))

    fresh = make_cache(shape, "int4")
    seq = fresh.sequence()
    feed(fresh, seq, limit - 64)
    results = [report("no budget, at 2,048", [feed(fresh, seq, 64)])]
    cache = make_cache(shape, "int4", budget=limit)
    seq = cache.sequence()
    for end in range(20_000, 100_001, 20_000):
        results.append(
            report(f"up to {end:,}", [feed(cache, seq, stretch) for _ in range(20_000 // stretch)])
        )
    yield results
