"""The suites of `tightkv bench` that run inside llama.cpp."""

import argparse
import functools
from collections.abc import Iterable
from pathlib import Path

from tightkv._cli._arguments import count
from tightkv._cli._document import read_document
from tightkv._measure.llama.model_file import gguf_file

SUITES = ("llama-cpp", "llama-cpp-kl")

_DEPTHS = (0, 4000, 16_000, 32_000)
_PROMPT_TOKENS = 8000
_TEXT_TOKENS = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    description = "The suites llama-cpp and llama-cpp-kl take a GGUF file as --model."
    add = parser.add_argument_group("llama.cpp", description).add_argument
    depths = " ".join(map(str, _DEPTHS))
    add(
        "--depths",
        nargs="+",
        type=count,
        metavar="N",
        help=f"tokens of context (default: {depths})",
    )
    add("--text", type=Path, metavar="FILE", help="what to read; llama-cpp can do without")
    add(
        "--tokens",
        type=count,
        metavar="N",
        help=f"in the whole prompt, or 0 for none (default: {_PROMPT_TOKENS}); "
        f"for llama-cpp-kl, of the text (default: {_TEXT_TOKENS})",
    )


def check(arguments: argparse.Namespace) -> None:
    """Refuses options that would have no effect, and suites that cannot share a model."""
    asked = set(arguments.suite)
    for option, suites in {"depths": SUITES[:1], "text": SUITES, "tokens": SUITES}.items():
        if getattr(arguments, option) is not None and asked.isdisjoint(suites):
            raise ValueError(f"--{option} has no effect without --suite {' or '.join(suites)}")
    if asked & set(SUITES) and (others := sorted(asked - set(SUITES))):
        raise ValueError(f"the suite {others[0]} does not run in llama.cpp; run it by itself")
    if "llama-cpp-kl" in asked and arguments.text is None:
        raise ValueError("the suite llama-cpp-kl needs a text to measure on; add --text FILE")


def run(arguments: argparse.Namespace) -> None:
    model = gguf_file(arguments.model)
    text = read_document(arguments.text) if arguments.text else ""

    import llama_cpp

    from tightkv._measure.llama import quality, report, speed
    from tightkv._measure.llama.process import default_threads
    from tightkv._measure.llama.rows import Row
    from tightkv._measure.machine import describe_machine
    from tightkv._measure.output import plain_console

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
        if suite == "llama-cpp":
            prompt = _PROMPT_TOKENS if arguments.tokens is None else arguments.tokens
            measurer = speed.Speed(model, threads, arguments.rounds, note, text)
            cases = measurer.run(arguments.depths or _DEPTHS, prompt)
        else:
            length = _TEXT_TOKENS if arguments.tokens is None else arguments.tokens
            with console.status("Reading the text with each cache, which takes minutes"):
                cases = [quality.divergences(model, threads, text, length, note)]
        rows = []
        for case in cases:
            console.print(report.case_table(case))
            rows += case
            report.save(rows, setting, arguments.output, suite)
    console.print(f"JSON and plots are in {arguments.output}")
