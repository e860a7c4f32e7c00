"""Measures the storage figures of docs/performance.md. Give it an otherwise idle machine."""

import argparse
import contextlib
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tightkv
from report import times_table
from tightkv._core import FORMATS
from tightkv._measure.output import plain_console
from tightkv._measure.timing import Contestant, Result, Stopwatch, race, summarize

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROUNDS = 7
LARGE: dict[str, Any] = {"layers": 32, "kv_heads": 8, "head_dim": 128, "format": "int4"}


def race_loads(case: str, loads: dict[str, Callable[[], object]], size: int) -> list[Result]:
    """Freeing what was loaded is not timed."""
    loaded: list[object] = []

    def contestant(name: str, load: Callable[[], object]) -> Contestant:
        return Contestant(name, lambda _: loaded.append(load()), size)

    contestants = [contestant(*entry) for entry in loads.items()]
    return race("loading", case, contestants, ROUNDS, between_turns=loaded.clear)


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
    with Stopwatch() as computing:
        prefill(model, cache, tokens)
    case, size = f"{len(tokens):,} tokens", cache.stats().bytes
    computed = summarize("loading", case, "computing", [computing.seconds], size)

    cache.save(folder / "prompt")
    calls: dict[str, Callable[[], object]] = {}
    for name, url in {"directory": folder / "store", "redis": arguments.redis}.items():
        if url is None:
            continue
        store = ModelStore(model, url, format="int4")
        store.put(tokens, store._cache.load(folder / "prompt"))
        print(f"{name}: a hit has {store.get(tokens).length():,} tokens")
        calls[name] = partial(store.get, tokens)
    calls["file"] = lambda: store._cache.load(folder / "prompt")
    calls["file, by TightCache.load"] = lambda: TightCache.load(model, folder / "prompt")
    plain_console().print(times_table([computed, *race_loads(case, calls, size)]))


def large(arguments: argparse.Namespace, folder: Path) -> None:
    """Loading a snapshot of 1 GB, against reading the file."""
    cache, path = tightkv.Cache(**LARGE), folder / "large"
    tokens = np.random.default_rng(0).standard_normal((27_000, 8, 128), np.float32)
    with cache.sequence() as seq:
        for layer in range(LARGE["layers"]):
            seq.append(layer, tokens, tokens)
        seq.save(path)
    size = path.stat().st_size
    loads: dict[str, Callable[[], object]] = {
        "load": lambda: cache.load(path),
        "Path.read_bytes": path.read_bytes,
        "numpy.fromfile": lambda: np.fromfile(path, np.uint8),
    }
    plain_console().print(times_table(race_loads("a snapshot", loads, size)))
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

    for format in FORMATS:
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

    from tightkv._measure.quality.kl import divergence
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
            divergences[name].append(divergence(stock, found))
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
