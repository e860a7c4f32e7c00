"""Hides a pass code in a long text, then asks llama.cpp for it without and with tightkv.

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

from tightkv._cli._arguments import positive
from tightkv._core import FORMATS
from tightkv._measure.llama import caches
from tightkv._measure.llama.model_file import gguf_file
from tightkv._measure.llama.process import Process, default_threads, started
from tightkv._measure.llama.session import BATCH, Session
from tightkv._measure.machine import describe_machine
from tightkv._measure.output import plain_console, table
from tightkv._measure.pass_code import PASS_CODE, first_sentence, make_prompt
from tightkv._measure.timing import Stopwatch

LEAD = "The pass code is"  # The answer starts so, which suits a model with no chat template too.
TURNS, TOKENS_PER_TURN = 8, 8
ANSWER_TOKENS = TURNS * TOKENS_PER_TURN + 1


@dataclass
class Run:
    process: Process
    reading: Stopwatch = field(default_factory=Stopwatch)
    decoding: Stopwatch = field(default_factory=Stopwatch)
    answer: list[int] = field(default_factory=list)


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


def compare(model: Path, tokens: int, format: str, threads: int, console: Console) -> bool:
    """Whether tightkv found the pass code, if the stock cache did."""
    kinds = caches.F16, caches.F16_UNFUSED, caches.tight(format)
    with console.status("Loading the model") as status, started(model, kinds, threads) as processes:
        stock, unfused, tight = runs = [Run(process) for process in processes]
        longest = stock.process.call(Session.trained_length) - ANSWER_TOKENS
        prompt = make_prompt(
            lambda message: stock.process.call(Session.prompt, message, LEAD), min(tokens, longest)
        )
        for process in processes:
            process.call(Session.open, len(prompt) + ANSWER_TOKENS)
            process.call(Session.read, prompt[:8])  # Brings the weights into memory.
            process.check_cache()
            process.call(Session.clear)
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
        console.print(f"On {describe_machine(threads)}.")
        return PASS_CODE in said(tight) or PASS_CODE not in said(stock)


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
