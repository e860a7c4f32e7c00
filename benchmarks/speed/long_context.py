"""A working set's speed and memory at 131,072 tokens, on random keys with facts among them. Linux.

`speed` times one layer against one that reads everything. `fill` puts a whole model's context in a
store, and `resume` answers from it, in a process that you may put under a memory cap.
"""

import argparse
import os
import re
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tightkv
from tightkv._measure.machine import describe_machine
from tightkv._measure.timing import Contestant, Stopwatch, race

TOKENS = 131_072
STEPS = 64  # Of an answer.
FACT_PLACES = (9_000, 50_000, 77_000, 120_000)
ONE_LAYER = {"layers": 4, "kv_heads": 8, "head_dim": 128}  # Four, to overflow the CPU's caches.
GRANITE = {"layers": 28, "kv_heads": 4, "head_dim": 64}
GROUP = 4

Floats = NDArray[np.float32]
rng = np.random.default_rng(0)


def make_cache(shape: dict[str, Any], **options: Any) -> tightkv.Cache:
    fixed: dict[str, Any] = {
        "format": "int4",
        "policy": "keydiff",
        "skip_values": True,
        "identity": "benchmark",
    }
    return tightkv.Cache(**(shape | fixed | options))


def filled(cache: tightkv.Cache, shape: dict[str, int]) -> tightkv.Sequence:
    """The nth fact has its key and its value in the nth channel."""
    sequence = cache.sequence()
    k, v = rng.standard_normal((2, TOKENS, shape["kv_heads"], shape["head_dim"]), np.float32)
    k[:, :, : len(FACT_PLACES)] = 0
    for fact, place in enumerate(FACT_PLACES):
        k[place, :, fact] = v[place, :, fact] = 32
    for layer in range(shape["layers"]):
        sequence.append(layer, k, v)
    return sequence


def tokens_seeking(shape: dict[str, int], facts: list[int]) -> list[Floats]:
    """q, k and v. One query head seeks the facts, and the others are random."""
    heads, dim = shape["kv_heads"], shape["head_dim"]
    sizes = [(len(facts), count, dim) for count in (GROUP * heads, heads, heads)]
    q, k, v = (rng.standard_normal(size, np.float32) for size in sizes)
    q[:, :, : len(FACT_PLACES)] = q[:, 0] = 0
    q[range(len(facts)), 0, facts] = 8
    return [q, k, v]


def answer(sequence: tightkv.Sequence, layers: int, tokens: list[Floats], _: int = 0) -> list[int]:
    """Decodes, and returns the fact that each layer found at each step."""
    steps = ([part[step : step + 1] for part in tokens] for step in range(len(tokens[0])))
    return [
        int(sequence.attend(layer, *step)[0, 0].argmax())
        for step in steps
        for layer in range(layers)
    ]


def ask(sequence: tightkv.Sequence, shape: dict[str, int]) -> None:
    for layer in range(shape["layers"]):
        sequence.attend(layer, *tokens_seeking(shape, [0] * 16))


def facts_in_turn() -> list[int]:
    return [step // 10 % len(FACT_PLACES) for step in range(STEPS)]


def time_one_layer(share: float) -> None:
    snapshot, layers = filled(make_cache(ONE_LAYER), ONE_LAYER).to_bytes(), ONE_LAYER["layers"]
    tokens, contestants = tokens_seeking(ONE_LAYER, facts_in_turn()), []
    with tempfile.TemporaryDirectory() as folder:
        for name, read, place in (
            ("Everything read", None, None),
            ("A working set", share, None),
            ("The rest in a file", share, folder),
        ):
            cache = make_cache(ONE_LAYER, working_set=read, page_folder=place)
            sequence = cache.from_bytes(snapshot)
            ask(sequence, ONE_LAYER)
            contestants.append(Contestant(name, partial(answer, sequence, layers, tokens), 0))
        results = race("", "", contestants, rounds=7)
    for result in results:
        ratio = results[0].ms / result.ms
        print(f"{result.contestant}: {result.ms / STEPS / layers:.2f} ms a step, {ratio:.1f}x")


def unreclaimable_bytes() -> int:
    sizes = re.findall(r"(?:RssAnon|RssShmem):\s+(\d+)", Path("/proc/self/status").read_text())
    return 1024 * sum(map(int, sizes))


def forget(paths: list[Path]) -> None:
    """Takes files out of the system's page cache."""
    for path in filter(Path.is_file, paths):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def resume(folder: Path, share: float, cold: bool) -> None:
    facts, layers, before = facts_in_turn(), GRANITE["layers"], unreclaimable_bytes()
    forget(list(folder.iterdir()) if cold else [])
    store = tightkv.PrefixStore(
        make_cache(GRANITE, working_set=share, page_folder=folder), folder, timeout=600
    )
    with Stopwatch() as loading:
        sequence = store.get(range(TOKENS))
        if sequence.length() < TOKENS - 64:
            raise SystemExit(f"{folder} does not hold the context; run `fill` first")
        ask(sequence, GRANITE)
    own = Path("/proc/self/fd").iterdir()
    forget([link for link in own if cold and link.resolve().parent == folder.resolve()])
    with Stopwatch() as decoding:
        found = answer(sequence, layers, tokens_seeking(GRANITE, facts))
    held, float16 = unreclaimable_bytes() - before, 4 * TOKENS * np.prod(list(GRANITE.values()))
    print(f"{np.equal(found, np.repeat(facts, layers)).sum()} of {len(found)} answers are right")
    print(f"{held / 1e6:.0f} MB cannot be reclaimed: 1/{float16 / held:.1f} of float16's")
    print(
        f"{loading.seconds:.1f} s to load and ask; {1e3 * decoding.seconds / STEPS:.1f} ms a token"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["speed", "fill", "resume"])
    parser.add_argument("--store", type=Path, default=Path("build/long-context"))
    parser.add_argument("--working-set", type=float, default=0.1)
    parser.add_argument("--cold", action="store_true", help="with nothing in the page cache")
    arguments = parser.parse_args()
    print(describe_machine(os.cpu_count() or 1))
    if arguments.job == "speed":
        time_one_layer(arguments.working_set)
    elif arguments.job == "fill":
        cache = make_cache(GRANITE)
        tightkv.PrefixStore(cache, arguments.store).put(range(TOKENS), filled(cache, GRANITE))
    else:
        resume(arguments.store, arguments.working_set, arguments.cold)


if __name__ == "__main__":
    main()
