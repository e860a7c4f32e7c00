"""Hides a pass code in a long text, then asks llama.cpp for it without and with tightkv.

Then it starts tightkv anew, and asks something else about the same text.

Each cache gets a process of its own, and they take turns, so that a machine whose speed drifts
treats them alike. A program of your own needs only `tightkv run` or `tightkv.llama_cpp.enable`.
"""

import argparse
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from pass_code import PASS_CODE, QUESTION, first_sentence, make_prompt
from tightkv._cli._arguments import positive
from tightkv._core import FORMATS
from tightkv._measure.llama import caches
from tightkv._measure.llama.caches import CacheKind
from tightkv._measure.llama.model_file import gguf_file
from tightkv._measure.llama.process import Process, default_threads, started
from tightkv._measure.llama.session import BATCH, Session
from tightkv._measure.machine import describe_machine
from tightkv._measure.output import plain_console, table
from tightkv._measure.timing import Stopwatch

LEAD = "The pass code is"  # The answer starts so, which suits a model with no chat template too.
SECOND_QUESTION, SECOND_LEAD = "Which number was I told to remember?", "The number is"
TURNS, TOKENS_PER_TURN = 8, 8
ANSWER_TOKENS = TURNS * TOKENS_PER_TURN + 1


@dataclass
class Run:
    process: Process
    reading: Stopwatch = field(default_factory=Stopwatch)
    decoding: Stopwatch = field(default_factory=Stopwatch)
    answer: list[int] = field(default_factory=list)


@dataclass
class Reading:
    message: str
    stock_seconds: float
    seconds: float
    found: bool  # Whether tightkv found the pass code, if the stock cache did.


def warm_up(process: Process, length: int) -> None:
    """Makes a context, and brings the weights into memory."""
    process.call(Session.open, length + ANSWER_TOKENS)
    process.call(Session.read_noise, 8)
    process.check_cache()
    process.call(Session.clear)


def read(runs: list[Run], prompt: list[int], bar: Progress) -> None:
    for start in bar.track(range(0, len(prompt), BATCH), description="Reading"):
        for run in runs:
            with run.reading:
                run.process.call(Session.read, prompt[start : start + BATCH])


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
            with run.decoding:
                run.answer += run.process.call(Session.generate, TOKENS_PER_TURN)


def said(run: Run) -> str:
    return first_sentence(LEAD + run.process.call(Session.answer, run.answer))


def report(runs: list[Run], tokens: int, console: Console) -> None:
    headings = "Cache", "Answer", "Reading\ntokens/s", "Decoding\ntokens/s", "Resident\nMB"
    resident = [run.process.call(Session.resident_bytes) / 1e6 for run in runs]
    rows = (
        [
            run.process.kind.name,
            said(run) if run.reading.seconds else "-",
            f"{tokens / run.reading.seconds:.0f}" if run.reading.seconds else "-",
            f"{TURNS * TOKENS_PER_TURN / run.decoding.seconds:.1f}",
            f"{megabytes:,.0f}" if run.reading.seconds else "-",
        ]
        for run, megabytes in zip(runs, resident, strict=True)
    )
    console.print(table(headings, rows, labels=2))
    *stock, tight = runs
    reading = min(run.reading.seconds for run in stock if run.reading.seconds)
    best = min(stock, key=lambda run: run.decoding.seconds)
    saved = resident[0] - resident[-1]
    console.print(
        f"tightkv decodes {best.decoding.seconds / tight.decoding.seconds:.1f}x as fast as the "
        f"faster stock setting, reads {reading / tight.reading.seconds:.1f}x as fast, and takes "
        f"{abs(saved):,.0f} MB {'less' if saved > 0 else 'more'}. Memory includes the weights."
    )
    if not all(run.reading.seconds for run in stock):
        console.print(
            "To save minutes, -fa off only decodes, on a cache filled to the same length."
        )


def compare(model: Path, tokens: int, kind: CacheKind, threads: int, console: Console) -> Reading:
    kinds = caches.F16, caches.F16_UNFUSED, kind
    with console.status("Loading the model") as status, started(model, kinds, threads) as processes:
        stock, unfused, tight = runs = [Run(process) for process in processes]
        messages: dict[tuple[int, ...], str] = {}

        def encode(message: str) -> list[int]:
            encoded = stock.process.call(Session.prompt, message, LEAD)
            messages[tuple(encoded)] = message
            return encoded

        longest = stock.process.call(Session.trained_length) - 2 * ANSWER_TOKENS
        prompt = make_prompt(encode, min(tokens, longest))
        for process in processes:
            warm_up(process, len(prompt))
        status.stop()
        console.print(f"The pass code {PASS_CODE} is hidden in a prompt of {len(prompt):,} tokens.")

        # Flash attention reads faster, but at depth llama.cpp decodes faster without it.
        with Progress(console=console, refresh_per_second=2) as bar:
            if unfused.process.call(Session.can_shift):
                read([stock, tight], prompt, bar)
                fill(unfused.process, len(prompt))
            else:
                read(runs, prompt, bar)
            answer(runs, bar)
        console.print(*tight.process.check_cache(), sep="\n")
        report(runs, len(prompt), console)
        found = PASS_CODE in said(tight) or PASS_CODE not in said(stock)
        return Reading(messages[tuple(prompt)], stock.reading.seconds, tight.reading.seconds, found)


def restart(model: Path, first: Reading, kind: CacheKind, threads: int, console: Console) -> None:
    console.print(f"\nA new process gets the same text, and is asked: {SECOND_QUESTION}")
    with started(model, [kind], threads) as (process,):
        prompt = process.call(
            Session.prompt, first.message.replace(QUESTION, SECOND_QUESTION), SECOND_LEAD
        )
        warm_up(process, len(prompt))
        with Stopwatch() as wait:
            process.call(Session.read_prompt, prompt)
        words = process.call(Session.answer, process.call(Session.generate, TOKENS_PER_TURN))
        console.print(*process.check_cache()[1:], first_sentence(SECOND_LEAD + words), sep="\n")
    console.print(
        f"Its first token took {wait.seconds:.2f} s, against {first.seconds:.1f} s the first time. "
        f"Stock llama.cpp takes {first.stock_seconds:.1f} s after every start."
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--tokens", type=positive, default=8000, help="(default: %(default)s)")
    parser.add_argument("--format", choices=FORMATS, default="int4", help="(default: %(default)s)")
    parser.add_argument("--threads", type=positive, help="(default: one for each core)")
    arguments = parser.parse_args()

    console = plain_console()
    try:
        model, threads = gguf_file(arguments.model), arguments.threads or default_threads()
        with tempfile.TemporaryDirectory(prefix="tightkv-") as store:
            kind = caches.tight(arguments.format, Path(store))
            first = compare(model, arguments.tokens, kind, threads, console)
            restart(model, first, kind, threads, console)
        console.print(f"On {describe_machine(threads)}.")
        if first.found:
            return 0
        print("demo: tightkv missed the pass code; try --format int8", file=sys.stderr)
    except (ValueError, OSError) as error:
        print(f"demo: {error}", file=sys.stderr)
    except KeyboardInterrupt:
        return 130
    return 1


if __name__ == "__main__":
    sys.exit(main())
