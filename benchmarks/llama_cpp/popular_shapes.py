"""A token's time in the shapes of popular models, with random weights, and in any trained model.

Each process holds an empty context and a deep one, and times a batch in both in turn. Attention's
time is the difference. Random weights attend evenly, so no values are skipped for them.

To hold both sides to AVX2, set TIGHTKV_ISA=avx2, and LLAMA_CPP_LIB_PATH to such a build.
"""

import argparse
import os
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from popular_models import MODELS

from tightkv._measure.llama.caches import F16, F16_UNFUSED, Q4_0, Q8_0, CacheKind, tight
from tightkv._measure.llama.process import Process, default_threads, started
from tightkv._measure.llama.session import BATCH, Session
from tightkv._measure.timing import Stopwatch

STOCK = [F16, F16_UNFUSED, Q8_0, Q4_0]
TURN_SECONDS = 0.15  # Short, since the speed of a virtual machine drifts.
MOST_TOKENS_ADDED = 1024  # In all the turns of one size of batch.
MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def fill(session: Session, depth: int, text: str, tiled: bool, path: Path) -> None:
    session.open(depth)
    session.follow(session.encode(text) if text else ())
    write = session.write_tiled_state if tiled and session.can_shift() else session.write_text_state
    write(depth, path.with_suffix(".part"))
    path.with_suffix(".part").rename(path)


def state_for(model: Path, kind: CacheKind, depth: int, text: str, folder: Path) -> Path:
    """The plugin reads much sooner than stock does, and writes the states that stock reads."""
    writer = replace(kind, format=kind.format or "int4")
    tiled = bool(text) and not kind.format  # Stock takes as long on any tokens.
    form = f"{writer.type}-{writer.flash_attention}-{'tiled' if tiled else writer.format}"
    path = folder / f"{model.stem}-{depth}-{form}.state"
    if not path.exists():
        with started(model, [writer], default_threads()) as (process,):
            process.call(fill, depth, text, tiled, path)
    return path


def set_up(session: Session, depth: int, growth: int, text: str, state: Path) -> None:
    session.follow(session.encode(text) if text else ())
    session.open(BATCH)
    session.swap_contexts()
    session.open(depth + growth)
    session.load_state(state)
    session.read_on(1)


def turn(session: Session, batch: int, most: int) -> list[tuple[float, float]]:
    """Seconds for a batch when empty and when deep, up to `most` times."""
    pairs, stop = list[tuple[float, float]](), time.perf_counter() + TURN_SECONDS
    while len(pairs) < most and (not pairs or time.perf_counter() < stop):
        session.swap_contexts()
        session.clear()
        session.read_on(1)
        with Stopwatch() as empty:
            session.read_on(batch)
        session.swap_contexts()
        with Stopwatch() as deep:
            session.read_on(batch)
        pairs.append((empty.seconds, deep.seconds))
    return pairs


def race(processes: list[Process], batch: int, rounds: int) -> None:
    pairs: dict[CacheKind, list[tuple[float, float]]] = {each.kind: [] for each in processes}
    for _ in range(rounds):
        for process in processes:
            time.sleep(0.02)  # Lets the last one's threads stop spinning.
            most = max(MOST_TOKENS_ADDED // rounds // batch, 1)
            pairs[process.kind] += process.call(turn, batch, most)
    ms = {
        kind: 1e3 * np.median([(empty, deep, deep - empty) for empty, deep in own], axis=0)
        for kind, own in pairs.items()
    }
    best = np.min([own for kind, own in ms.items() if not kind.format] or list(ms.values()), axis=0)
    print(f"  {f'Batch of {batch}, ms':<20}{'Empty':>17}{'Deep':>17}{'Attention':>17}")
    for kind, own in ms.items():
        cells = [f"{x:>9.1f} ({y / x:4.2f}x)" for x, y in zip(own, best, strict=True)]
        print(f"  {kind.name:<20}{''.join(cells)}", flush=True)


def measure(model: Path, reader: Path, text: str, arguments: argparse.Namespace) -> None:
    ours = [replace(tight(name), may_skip=bool(text)) for name in arguments.formats]
    kinds = [kind for number, kind in enumerate(STOCK) if number in arguments.stock] + ours
    growth = sum(max(MOST_TOKENS_ADDED, arguments.rounds * each) for each in arguments.batches) + 1
    states = [state_for(reader, kind, arguments.depth, text, arguments.folder) for kind in kinds]
    with started(model, kinds, default_threads()) as processes:
        for process, state in zip(processes, states, strict=True):
            process.call(set_up, arguments.depth, growth, text, state)
            process.check_cache()
        for batch in arguments.batches:
            race(processes, batch, arguments.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="where models and states are kept for the next run")
    add("--models", nargs="*", choices=MODELS, default=list(MODELS))
    add("--trained", type=Path, nargs=2, metavar=("GGUF", "TEXT"), help="another model, on a text")
    add("--gigabytes", type=float, default=MEMORY / 12e9, help="of a file; each cache loads one")
    add("--depth", type=int, default=32_000)
    add("--batches", type=int, nargs="+", default=[1, 8, 128])
    add("--formats", nargs="+", default=["int4"])
    add("--stock", type=int, nargs="*", default=range(4), help="from 0: f16, -fa off, q8_0, q4_0")
    add("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print("Each ratio is to the fastest stock cache in its column. Stock's default is f16, -fa on.")
    for name in arguments.models:
        model = MODELS[name]
        layers = model.layers_within(1e9 * arguments.gigabytes)
        print(f"{name}'s shape, random weights, {layers} of {model.layers} layers", flush=True)
        files = [
            model.write(arguments.folder / f"{name}-{layers}{mark}.gguf", layers, thin=bool(mark))
            for mark in ("", "-thin")
        ]
        measure(files[0], files[1], "", arguments)
    if arguments.trained:
        path, text = arguments.trained
        print(path.name, flush=True)
        measure(path, path, text.read_text()[: 6 * arguments.depth + 20_000], arguments)


if __name__ == "__main__":
    main()
