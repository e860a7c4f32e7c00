"""Times tightkv beside PyTorch, ONNX Runtime, the stock caches and a plain read of memory."""

import argparse
from pathlib import Path

import torch

import report
import suites
import whole_model
from tightkv._cli._arguments import add_model_arguments, positive
from tightkv._cli._model import load_model
from tightkv._measure.output import plain_console

LAYER_SUITES = (
    *("shapes", "context", "batch", "heads", "drafts", "steps"),
    *("prompt", "append", "eviction", "removal", "scale", "budget"),
)
MODEL_SUITES = ("decoding", "prefill")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, everything = parser.add_argument, LAYER_SUITES + MODEL_SUITES
    add("--suite", nargs="+", choices=everything, default=everything)
    add("--rounds", type=positive, default=15, help="for each contestant; slow cases take a third")
    add("--threads", type=positive, help="(default: one for each core)")
    add("--output", type=Path, default=Path("results"), help="a folder for JSON and plots")
    add_model_arguments(parser)
    arguments = parser.parse_args(argv)
    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    arguments.output.mkdir(parents=True, exist_ok=True)
    console = plain_console(width=110)
    console.print(report.machine())
    results = []
    for suite in arguments.suite:
        if suite in MODEL_SUITES:
            model, _ = load_model(arguments.model, arguments.dtype)
            cases = getattr(whole_model, suite)(model, arguments.rounds)
        else:
            cases = getattr(suites, suite)(arguments.rounds)
        for case in cases:
            console.print(report.times_table(case))
            results += case
        report.save(results, arguments.output)
    console.print(f"JSON and plots are in {arguments.output}")


if __name__ == "__main__":
    main()
