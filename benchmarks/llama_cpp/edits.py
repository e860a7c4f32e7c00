"""Decoding and memory after edits that leave a cache in pieces, beside stock llama.cpp's.

It measures the figures of docs/performance.md. Give it an otherwise idle machine.
"""

import argparse
from collections.abc import Callable
from operator import methodcaller
from pathlib import Path

from tightkv._measure.llama.caches import F16, tight
from tightkv._measure.llama.process import default_threads, started
from tightkv._measure.llama.session import BATCH, Session
from tightkv._measure.output import number, plain_console, table
from tightkv._measure.timing import Contestant, race

KINDS = F16, tight("int8"), tight("int4")
ROUNDS = 9
TOKENS_PER_ROUND = 4
SPARE_TOKENS = 256


def read(session: Session, count: int) -> None:
    for start in range(0, count, BATCH):
        session.read_on(min(BATCH, count - start))


def no_edit(session: Session) -> None:
    session.open(768 + SPARE_TOKENS)
    read(session, 768)


def code_completion(session: Session) -> None:
    session.open(768 + SPARE_TOKENS)
    for turn in range(1, 97):
        read(session, 208)
        session.remove(8 * turn, -1)


def closed_gaps(session: Session) -> None:
    session.open(1500 + SPARE_TOKENS)
    read(session, 1500)
    for start in range(1400, 0, -4):
        session.shift(keep=start, drop=1)


def self_extend(session: Session) -> None:
    """As llama-completion's --grp-attn-n 4 does."""
    session.open(1100 + SPARE_TOKENS)
    read(session, 1100)
    session.group_positions(1024, 4)


def holes(session: Session) -> None:
    session.open(1500 + SPARE_TOKENS)
    read(session, 1500)
    for start in range(100, 1400, 20):
        session.remove(start, start + 5)
        session.generate(1)


def joined(session: Session) -> None:
    session.open(4000 + SPARE_TOKENS, sequences=2)
    read(session, 2000)
    session.switch_to(1, position=2000)
    read(session, 2000)
    session.copy_from(0)


def unused_cells(session: Session) -> None:
    session.open(100_000)
    read(session, 100)


def many_slots(session: Session) -> None:
    """Each keeps a part of its last prompt, three times."""
    session.open(32 * 256, sequences=32)
    for turn in range(3):
        for slot in range(32):
            kept = turn and (37 * slot + 50 * turn) % 150
            session.switch_to(slot, position=kept)
            session.remove(kept, -1)
            read(session, 250 - 3 * slot - kept)


EDITS: dict[str, Callable[[Session], None]] = {
    "768 tokens, no edit": no_edit,
    "96 turns keep 8 and drop 200": code_completion,
    "350 closed gaps": closed_gaps,
    "Self-extend by 4": self_extend,
    "65 holes": holes,
    "Two sequences joined": joined,
    "100 tokens in 100,000 cells": unused_cells,
    "32 slots reuse prefixes": many_slots,
}


def measure(model: Path, text: str, name: str) -> list[list[str]]:
    with started(model, KINDS, default_threads()) as processes:
        sizes = []
        for process in processes:
            process.call(Session.follow, process.call(Session.encode, text))
            process.call(Session.open, SPARE_TOKENS)
            process.call(Session.read_on, 208)  # Brings in the weights and the graph's buffers.
            sizes.append(-process.call(Session.resident_bytes))
            process.call(EDITS[name])

        def milliseconds(tokens: int, rounds: int) -> list[float]:
            turn = methodcaller("call", Session.generate, tokens)
            contestants = [Contestant(p.kind.name, lambda _, p=p: turn(p), 0) for p in processes]  # type: ignore[misc]
            return [result.ms / tokens for result in race("edits", name, contestants, rounds)]

        first, later = milliseconds(1, 1), milliseconds(TOKENS_PER_ROUND, ROUNDS)
        for index, process in enumerate(processes):
            process.check_cache()
            sizes[index] += process.call(Session.resident_bytes)
    figures = zip(KINDS, first, later, sizes, strict=True)
    return [
        [name, kind.name, number(a), number(b), number(size / 1e6)] for kind, a, b, size in figures
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--only", default="", help="the edits whose names hold this")
    arguments = parser.parse_args()
    text = arguments.text.read_text()[:30_000]
    rows = [
        row
        for name in EDITS
        if arguments.only in name
        for row in measure(arguments.model, text, name)
    ]
    headings = "After", "Cache", "First token, ms", "Later ones, ms", "MB added"
    plain_console(width=110).print(table(headings, rows))


if __name__ == "__main__":
    main()
