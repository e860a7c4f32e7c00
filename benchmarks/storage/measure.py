"""Measures the storage figures of docs/performance.md. Give it an otherwise idle machine."""

import argparse
import contextlib
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import tightkv

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 7
LARGE = {"layers": 32, "kv_heads": 8, "head_dim": 128, "format": "int4"}


def seconds(call: Callable[[], object]) -> float:
    """Freeing the result is not timed."""
    start = time.perf_counter()
    result = call()
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def medians(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The calls take turns, so that a change in the machine's speed reaches them all."""
    rounds = [{name: seconds(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def model_and_tokens(text: Path) -> tuple[Any, list[int]]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_grad_enabled(False)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    return model, AutoTokenizer.from_pretrained(MODEL).encode(text.read_text()[:150_000])


def prompt(arguments: argparse.Namespace, folder: Path) -> None:
    """Loading 8,000 tokens, against computing them."""
    from tightkv.transformers import ModelStore, TightCache
    from tightkv.transformers._prefill import prefill

    model, tokens = model_and_tokens(arguments.text)
    tokens = tokens[:8000]
    prefill(model, TightCache(model, format="int4"), tokens[:512])
    cache = TightCache(model, format="int4")
    computing = seconds(lambda: prefill(model, cache, tokens))
    print(f"computing: {computing:.1f} s, into {cache.stats().bytes / 1e6:.1f} MB")

    cache.save(folder / "prompt")
    calls: dict[str, Callable[[], object]] = {}
    for name, url in {"directory": folder / "store", "redis": arguments.redis}.items():
        if url is None:
            continue
        store = ModelStore(model, url, format="int4")
        store.put(tokens, store._cache.load(folder / "prompt"))
        print(f"{name}: a hit has {store.get(tokens).length():,} tokens")
        calls[name] = lambda store=store: store.get(tokens)
    calls["file"] = lambda: store._cache.load(folder / "prompt")
    calls["file, by TightCache.load"] = lambda: TightCache.load(model, folder / "prompt")
    for name, loading in medians(calls).items():
        print(f"{name}: {loading * 1e3:.1f} ms, {computing / loading:.0f}x as fast")


def large(arguments: argparse.Namespace, folder: Path) -> None:
    """Loading a snapshot of 1 GB, against reading the file."""
    cache, path = tightkv.Cache(**LARGE), folder / "large"
    tokens = np.random.default_rng(0).standard_normal((27_000, 8, 128), np.float32)
    with cache.sequence() as seq:
        for layer in range(LARGE["layers"]):
            seq.append(layer, tokens, tokens)
        seq.save(path)
    size = path.stat().st_size
    times = medians(
        {
            "load": lambda: cache.load(path),
            "Path.read_bytes": path.read_bytes,
            "numpy.fromfile": lambda: np.fromfile(path, np.uint8),
        }
    )
    for name, elapsed in times.items():
        print(f"{name}: {elapsed * 1e3:.0f} ms; load takes {times['load'] / elapsed:.2f}x that")
    script = (
        f"import sys, tightkv; tightkv.Cache(**{LARGE}).load(sys.argv[1]);"
        "print(open('/proc/self/status').read())"
    )
    status = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
    print(f"a process that loads its {size / 1e6:,.0f} MB peaks at {peak / size:.3f}x that")


def sharing(arguments: argparse.Namespace, folder: Path) -> None:
    """100 sequences that share 4,096 tokens and have 64 more, against 100 separate ones."""
    states = np.random.default_rng(0).standard_normal((4160, 3, 64), np.float32)
    prefix = list(range(4096))

    def finish(seq: tightkv.Sequence, length: int) -> tightkv.Sequence:
        seq.attend(0, *[states[seq.length() : length]] * 3)
        return seq

    for format in ("exact", "int8", "int4", "int3", "int2"):
        cache = tightkv.Cache(1, 3, 64, format=format)
        with finish(cache.sequence(), 4160):
            separate = 100 * cache.stats().bytes
        store = tightkv.PrefixStore(cache)
        store.put(prefix, finish(cache.sequence(), 4096))
        with contextlib.ExitStack() as alive:
            for i in range(100):
                alive.enter_context(finish(store.get(prefix + [i] * 64), 4160))
            print(f"{format}: {cache.stats().bytes / separate:.1%}")


def quality(arguments: argparse.Namespace, folder: Path) -> None:
    """KL(stock || tightkv) over the last 1,024 of 2,048 tokens, after a miss and after a hit."""
    import torch

    from tightkv.transformers import ModelStore, TightCache
    from tightkv.transformers._keyword import passing
    from tightkv.transformers._reuse import read

    model, tokens = model_and_tokens(arguments.text)

    def rest(cache: TightCache, window: list[int]) -> torch.Tensor:
        starts = range(cache.get_seq_length(), 2048, 64)
        chunks = (torch.tensor([window[start : start + 64]]) for start in starts)
        logits = torch.cat([model(ids, **passing(cache)).logits[0] for ids in chunks])
        return logits[-1024:].log_softmax(-1)

    divergences: dict[str, list[torch.Tensor]] = {"miss": [], "hit": []}
    for start in (0, 6144, 12288, 18432):
        window = tokens[start : start + 2048]
        stock = model(torch.tensor([window]), logits_to_keep=1024).logits[0].log_softmax(-1)
        store = ModelStore(model, format=arguments.format)
        cache = TightCache(model, store=store)
        missed = rest(cache, window)
        # The worst case: a hit in the middle of a longer prompt has no exact recent tokens.
        store.put(window, cache.sequences[0])
        cache = TightCache(model, store=store)
        read(model, cache, window[:1024])
        for name, found in {"miss": missed, "hit": rest(cache, window)}.items():
            divergences[name].append((stock.exp() * (stock - found)).sum(-1))
    for name, windows in divergences.items():
        kl = torch.stack(windows)
        print(f"{name}: mean {kl.mean():.5f}; over the first 64 tokens {kl[:, :64].mean():.5f}")


def main() -> None:
    measures = {measure.__name__: measure for measure in (prompt, large, sharing, quality)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--text", type=Path, help="for prompt and quality: 150 kB or more")
    parser.add_argument("--redis", metavar="URL", help="for prompt: a server to leave 60 MB in")
    parser.add_argument("--format", default="int4", help="for quality (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.measure in ("prompt", "quality") and arguments.text is None:
        parser.error(f"{arguments.measure} needs --text")
    with tempfile.TemporaryDirectory() as folder:
        measures[arguments.measure](arguments, Path(folder))


if __name__ == "__main__":
    main()
