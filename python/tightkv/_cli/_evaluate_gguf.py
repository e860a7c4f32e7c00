"""`tightkv eval` for a GGUF file, which runs in llama.cpp."""

import argparse
from dataclasses import asdict
from functools import cache

from tightkv._cli import bench
from tightkv._cli._document import read_document
from tightkv._measure.llama.model_file import gguf_file

KL_TOKENS = 2048


def run(arguments: argparse.Namespace, defaults: argparse.Namespace) -> None:
    """`defaults` are the arguments when none is given."""
    measure, own = "kl", {"kl_tokens"}
    if arguments.working_set:
        measure, own = "recall", {"working_set", "recall_tokens", "facts", "seed"}
    honoured = {"command", "file", "model", "output", "format", *own}
    unset = vars(defaults) | {"measure": arguments.measure and [measure]}
    for name, value in vars(arguments).items():
        if name not in honoured and value != unset[name]:
            raise ValueError(
                f"--{name.replace('_', '-')} does not apply to a GGUF file, of which only the KL "
                "of each --format is measured, or the recall and speed of each --working-set; "
                "leave it out, or name the model's folder"
            )
    if arguments.working_set:
        return _measure_working_sets(arguments)
    arguments.text, arguments.tokens = arguments.file, arguments.kl_tokens or KL_TOKENS
    arguments.suite, arguments.depths, arguments.threads = [bench.KL], None, None
    bench.run(arguments, arguments.format)


def _measure_working_sets(arguments: argparse.Namespace) -> None:
    model, text = gguf_file(arguments.model), read_document(arguments.file)

    from tightkv._measure.llama.process import default_threads
    from tightkv._measure.llama.working_set import WorkingSets
    from tightkv._measure.machine import describe_machine
    from tightkv._measure.output import number, optional_plots, plain_console, table, write_json

    console, threads, facts = plain_console(width=110), default_threads(), arguments.facts
    setting = {"model": ascii(model.name)[1:-1], "machine": describe_machine(threads)}
    console.print(*setting.values(), sep="\n")
    measurer = WorkingSets(
        model, threads, text, arguments.recall_tokens, facts, arguments.seed, cache(console.print)
    )
    arguments.output.mkdir(parents=True, exist_ok=True)
    with console.status("Reading the text with each format, which takes minutes"):
        findings = list(measurer.run(arguments.format, sorted({1, *arguments.working_set})[::-1]))
    rows = [
        [
            result.cache,
            f"{result.share:g}",
            f"{round(result.score * facts)}/{facts}",
            number(result.tokens_per_second),
            f"{result.tokens_per_second / each.tokens_per_second_when_empty:.0%}",
        ]
        for each in findings
        for result in each.results
    ]
    headings = ["Share read", "Facts", "Tokens/s", "Of the speed when empty"]
    console.print(table([f"{findings[0].tokens:,} tokens", *headings], rows))
    record = {**setting, "formats": list(map(asdict, findings))}
    write_json(arguments.output / "working_set.json", record)
    if plots := optional_plots("llama"):
        results = [result for each in findings for result in each.results]
        plots.plot_shares(results, setting["model"], arguments.output / "working_set.png")
    console.print(f"Saved in {arguments.output}")
