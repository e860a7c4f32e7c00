"""Compare tightkv with llama.cpp's own caches on a GGUF file: speed and memory, or KL."""

import argparse
import functools
from collections.abc import Iterable, Sequence
from pathlib import Path

from tightkv._cli._arguments import count, positive
from tightkv._cli._document import read_document
from tightkv._measure.llama.model_file import gguf_file

SPEED, KL = "llama-cpp", "llama-cpp-kl"

_DEPTHS = (0, 4000, 16_000, 32_000)
_PROMPT_TOKENS = 8000
_TEXT_TOKENS = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, default = parser.add_argument, " (default: %(default)s)"
    add("--model", required=True, metavar="FILE", help="a GGUF file")
    add("--suite", nargs="+", choices=(SPEED, KL), default=[SPEED], help=default)
    add("--text", type=Path, metavar="FILE", help=f"what to read; {SPEED} can do without")
    add("--depths", nargs="+", type=count, metavar="N", help=f"of context (default: {_DEPTHS})")
    add(
        "--tokens",
        type=count,
        metavar="N",
        help=f"in the whole prompt, or 0 for none (default: {_PROMPT_TOKENS}); "
        f"for {KL}, of the text (default: {_TEXT_TOKENS})",
    )
    add("--rounds", type=positive, default=15, help="turns for each contestant" + default)
    add("--threads", type=positive, help="(default: one for each core)")
    add("--output", type=Path, default="results", metavar="FOLDER", help=default)


def run(arguments: argparse.Namespace, formats: Sequence[str] = ("exact", "int8", "int4")) -> None:
    if arguments.depths is not None and SPEED not in arguments.suite:
        raise ValueError(f"--depths has no effect without --suite {SPEED}")
    if KL in arguments.suite and arguments.text is None:
        raise ValueError(f"the suite {KL} needs a text to measure on; add --text FILE")
    model = gguf_file(arguments.model)
    text = read_document(arguments.text) if arguments.text else ""

    import llama_cpp

    from tightkv._measure.llama import quality, report, speed
    from tightkv._measure.llama.process import default_threads
    from tightkv._measure.llama.rows import Row
    from tightkv._measure.machine import describe_machine
    from tightkv._measure.output import optional_plots, plain_console

    threads = arguments.threads or default_threads()
    setting = {
        "model": ascii(model.name)[1:-1],
        "host": f"llama-cpp-python {llama_cpp.__version__}",
        "machine": describe_machine(threads),
    }
    arguments.output.mkdir(parents=True, exist_ok=True)
    console = plain_console(width=110)
    console.print(*setting.values(), sep="\n")
    note = functools.cache(console.print)  # Each line once.
    for suite in arguments.suite:
        cases: Iterable[list[Row]]
        if suite == SPEED:
            prompt = _PROMPT_TOKENS if arguments.tokens is None else arguments.tokens
            measurer = speed.Speed(model, threads, arguments.rounds, note, text)
            cases = measurer.run(arguments.depths or _DEPTHS, prompt)
        else:
            length = _TEXT_TOKENS if arguments.tokens is None else arguments.tokens
            with console.status("Reading the text with each cache, which takes minutes"):
                cases = [quality.divergences(model, threads, text, length, note, formats)]
        rows = []
        for case in cases:
            console.print(report.case_table(case))
            rows += case
            report.save(rows, setting, arguments.output, suite)
        if suite == SPEED and (plots := optional_plots("llama")):
            plots.plot_speeds(rows, setting, arguments.output / f"{suite}.png")
    console.print(f"Saved in {arguments.output}")
