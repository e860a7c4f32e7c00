"""Times `put` and `get` in full stores of different sizes, and with different numbers of pins.

Each prompt is one small entry, and each timed `put` has to drop one. The two stores of a case take
turns.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np

import tightkv
from tightkv._measure.timing import Stopwatch

CALLS, TURNS = 200, 10
# The entries and the pins of the smaller store, and of the larger one.
CASES = {"entries": [(1_000, 0), (100_000, 0)], "pins": [(3_000, 200), (3_000, 2_000)]}
CACHE = tightkv.Cache(1, 1, 8, format="exact", sinks=0, identity="scale", threads=1)
PAGE = np.ones((64, 1, 8), np.float16)

Url = str | Path | None


def computed() -> tightkv.Sequence:
    seq = CACHE.sequence()
    seq.append(0, PAGE, PAGE)
    return seq


def bytes_of_an_entry(url: Url) -> int:
    store = tightkv.PrefixStore(CACHE, url)
    store.put(np.zeros(64, int), computed())
    size = store.stats().bytes
    store.clear()
    return size


class FullStore:
    def __init__(self, url: Url, entries: int, pins: int) -> None:
        limit = entries * bytes_of_an_entry(url)
        self.store = tightkv.PrefixStore(CACHE, url, max_bytes=limit, timeout=600)
        self.numbers, self.pins = itertools.count(), pins
        self.puts, self.gets = Stopwatch(), Stopwatch()
        for number in itertools.islice(self.numbers, entries):
            self.store.put(np.full(65, number), computed())
            if number < pins:
                self.store.pin(np.full(65, number))

    def take_turn(self) -> None:
        for number in itertools.islice(self.numbers, CALLS):
            ids, seq = np.full(65, number), computed()
            with self.puts:
                self.store.put(ids, seq)
            with self.gets:
                found = self.store.get(ids).length()
            if found != 64:
                raise RuntimeError("a prompt that was just stored was not found")

    def empty(self) -> None:
        for number in range(self.pins):
            self.store.unpin(np.full(65, number))
        self.store.clear()


def measure(place: str, urls: list[Url]) -> None:
    for name, sizes in CASES.items():
        stores = [FullStore(url, *size) for url, size in zip(urls, sizes, strict=True)]
        for store in stores * TURNS:
            store.take_turn()
        small, large = stores
        for call, *watches in [("put", small.puts, large.puts), ("get", small.gets, large.gets)]:
            few, many = (1e3 * watch.seconds / (CALLS * TURNS) for watch in watches)
            print(f"{place}, more {name}, {call}: {few:.3f} to {many:.3f} ms, {many / few:.2f}x")
        for store in stores:
            store.empty()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--redis", nargs=2, metavar="URL", help="two empty databases")
    arguments = parser.parse_args()
    measure("memory", [None, None])
    with tempfile.TemporaryDirectory() as folder:
        measure("directory", [Path(folder, "small"), Path(folder, "large")])
    if arguments.redis:
        measure("Redis", arguments.redis)


if __name__ == "__main__":
    main()
