"""Hides a pass code in a long text, then asks llama.cpp for it without and with tightkv.

Each cache gets a process of its own, and they take turns, so that a machine whose speed drifts
treats them alike. A program of your own needs only `tightkv run` or `tightkv.llama_cpp.enable`.
"""

import argparse
import bisect
import random
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

from tightkv._benchmark.machine import describe_machine
from tightkv._cli._arguments import positive
from tightkv._core import FORMATS
from tightkv._llama import caches
from tightkv._llama.model_file import gguf_file
from tightkv._llama.process import Process, default_threads, started
from tightkv._llama.session import BATCH, Session

PASS_CODE = "71542"
LEAD = "The pass code is"  # The answer starts so, which suits a model with no chat template too.
TURNS, TOKENS_PER_TURN = 8, 8
ANSWER_TOKENS = TURNS * TOKENS_PER_TURN + 1

PEOPLE = ["The baker", "A sailor", "The teacher", "An old farmer", "The mayor", "A young painter"]
ACTIONS = ["walked to", "wrote about", "talked about", "waited near", "looked for", "returned to"]
PLACES = ["the harbour", "the mill", "the market", "the orchard", "the station", "the stone bridge"]
TIMES = ["at dawn", "before lunch", "in the rain", "on Sunday", "after the fair", "late at night"]


@dataclass
class Run:
    process: Process
    reading_seconds: float = 0
    decoding_seconds: float = 0
    answer: list[int] = field(default_factory=list)


def make_prompt(process: Process, tokens: int) -> list[int]:
    """The longest that has at most so many tokens."""

    def with_sentences(count: int) -> list[int]:
        rng = random.Random(0)
        parts = PEOPLE, ACTIONS, PLACES, TIMES
        sentences = [" ".join(map(rng.choice, parts)) + "." for _ in range(count)]
        sentences.insert(count // 2, f"The pass code is {PASS_CODE}. Remember it.")
        return process.call(
            Session.prompt, " ".join(sentences) + "\n\nWhat is the pass code?", LEAD
        )

    count = bisect.bisect(range(tokens // 8 + 1), tokens, key=lambda n: len(with_sentences(n))) - 1
    if count < 0:
        raise ValueError(
            f"the question alone takes {len(with_sentences(0))} tokens, and there is room for "
            f"{max(tokens, 0)}; raise --tokens, or use a model with a longer context"
        )
    return with_sentences(count)


def read(runs: list[Run], prompt: list[int], bar: Progress) -> None:
    for start in bar.track(range(0, len(prompt), BATCH), description="Reading"):
        for run in runs:
            began = time.perf_counter()
            run.process.call(Session.read, prompt[start : start + BATCH])
            run.reading_seconds += time.perf_counter() - began


def fill(process: Process, length: int) -> None:
    """Takes a cache to this length in a moment, to time its decoding."""
    with tempfile.TemporaryDirectory(prefix="tightkv-") as folder:
        process.call(Session.write_tiled_state, length - 1, Path(folder, "state"))
        process.call(Session.open, length + ANSWER_TOKENS)
        process.call(Session.load_state, Path(folder, "state"))


def answer(runs: list[Run], bar: Progress) -> None:
    for run in runs:
        run.answer += run.process.call(Session.generate, 1)  # The first step plans the graph.
    for _ in bar.track(range(TURNS), description="Answering"):
        for run in runs:
            began = time.perf_counter()
            run.answer += run.process.call(Session.generate, TOKENS_PER_TURN)
            run.decoding_seconds += time.perf_counter() - began


def first_sentence(run: Run) -> str:
    text = (LEAD + run.process.call(Session.answer, run.answer)).partition("\n")[0]
    return "".join(c if c.isprintable() else " " for c in "".join(text.partition(".")[:2]))


def report(runs: list[Run], tokens: int, console: Console) -> None:
    headings = "Reading\ntokens/s", "Decoding\ntokens/s", "Resident\nMB"
    table = Table("Cache", "Answer", *(Column(heading, justify="right") for heading in headings))
    resident = [run.process.call(Session.resident_bytes) / 1e6 for run in runs]
    for run, megabytes in zip(runs, resident, strict=True):
        table.add_row(
            run.process.kind.name,
            first_sentence(run) if run.reading_seconds else "-",
            f"{tokens / run.reading_seconds:.0f}" if run.reading_seconds else "-",
            f"{TURNS * TOKENS_PER_TURN / run.decoding_seconds:.1f}",
            f"{megabytes:,.0f}" if run.reading_seconds else "-",
        )
    console.print(table)
    *stock, tight = runs
    reading = min(run.reading_seconds for run in stock if run.reading_seconds)
    best = min(stock, key=lambda run: run.decoding_seconds)
    saved = resident[0] - resident[-1]
    console.print(
        f"tightkv decodes {best.decoding_seconds / tight.decoding_seconds:.1f}x as fast as the "
        f"faster stock setting, reads {reading / tight.reading_seconds:.1f}x as fast, and takes "
        f"{abs(saved):,.0f} MB {'less' if saved > 0 else 'more'}. Memory includes the weights."
    )
    if not all(run.reading_seconds for run in stock):
        console.print(
            "To save minutes, -fa off only decodes, on a cache filled to the same length."
        )


def compare(model: Path, tokens: int, format: str, threads: int, console: Console) -> bool:
    """Whether tightkv found the pass code, if the stock cache did."""
    kinds = caches.F16, caches.F16_UNFUSED, caches.tight(format)
    with console.status("Loading the model") as status, started(model, kinds, threads) as processes:
        stock, unfused, tight = runs = [Run(process) for process in processes]
        longest = stock.process.call(Session.trained_length) - ANSWER_TOKENS
        prompt = make_prompt(stock.process, min(tokens, longest))
        for process in processes:
            process.call(Session.open, len(prompt) + ANSWER_TOKENS)
            process.call(Session.read, prompt[:8])  # Brings the weights into memory.
            process.check_cache()
            process.call(Session.clear)
        status.stop()
        console.print(f"The pass code {PASS_CODE} is hidden in a prompt of {len(prompt):,} tokens.")

        # Flash attention reads faster, but at depth llama.cpp decodes faster without it.
        with Progress(console=console, refresh_per_second=2) as bar:
            if unfused.process.call(Session.can_tile):
                read([stock, tight], prompt, bar)
                fill(unfused.process, len(prompt))
            else:
                read(runs, prompt, bar)
            answer(runs, bar)
        console.print(*tight.process.check_cache(), sep="\n")
        report(runs, len(prompt), console)
        console.print(f"On {describe_machine(threads)}.")
        return PASS_CODE in first_sentence(tight) or PASS_CODE not in first_sentence(stock)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--tokens", type=positive, default=8000, help="(default: %(default)s)")
    parser.add_argument("--format", choices=FORMATS, default="int4", help="(default: %(default)s)")
    parser.add_argument("--threads", type=positive, help="(default: one for each core)")
    arguments = parser.parse_args()

    console = Console(highlight=False, markup=False, emoji=False)
    try:
        model, threads = gguf_file(arguments.model), arguments.threads or default_threads()
        if compare(model, arguments.tokens, arguments.format, threads, console):
            return 0
        print("demo: tightkv missed the pass code; try --format int8", file=sys.stderr)
    except (ValueError, OSError) as error:
        print(f"demo: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 1


if __name__ == "__main__":
    sys.exit(main())
