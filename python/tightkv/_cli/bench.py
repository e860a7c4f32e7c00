"""Time tightkv beside PyTorch, ONNX Runtime, the stock caches and a plain read of memory."""

import argparse
from pathlib import Path

from tightkv._cli import _bench_llama
from tightkv._cli._arguments import add_model_arguments, positive

_LAYER_SUITES = (
    "shapes",
    "context",
    "batch",
    "heads",
    "drafts",
    "steps",
    "prompt",
    "append",
    "eviction",
    "removal",
    "scale",
    "budget",
)
_MODEL_SUITES = ("decoding", "prefill")
SUITES = _LAYER_SUITES + _MODEL_SUITES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--suite",
        nargs="+",
        choices=SUITES + _bench_llama.SUITES,
        default=SUITES,
        help="(default: all but llama.cpp's)",
    )
    parser.add_argument(
        "--rounds",
        type=positive,
        default=15,
        help="turns for each contestant; slow cases take a third (default: %(default)s)",
    )
    parser.add_argument("--threads", type=positive, help="(default: one for each core)")
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("results"),
        metavar="FOLDER",
        help="for JSON and plots (default: %(default)s)",
    )
    add_model_arguments(parser)
    _bench_llama.add_arguments(parser)


def run(arguments: argparse.Namespace) -> None:
    _bench_llama.check(arguments)
    if arguments.suite[0] in _bench_llama.SUITES:
        _bench_llama.run(arguments)
    else:
        _run_in_torch(arguments)


def _run_in_torch(arguments: argparse.Namespace) -> None:
    import torch

    from tightkv._cli._model import load_model
    from tightkv._measure.output import plain_console, times_table
    from tightkv._measure.speed import report, suites, whole_model

    if arguments.threads:
        torch.set_num_threads(arguments.threads)
    arguments.output.mkdir(parents=True, exist_ok=True)
    console = plain_console(width=110)
    console.print(report.machine())
    results = []
    for suite in arguments.suite:
        if suite in _MODEL_SUITES:
            model, _ = load_model(arguments.model, arguments.dtype)
            cases = getattr(whole_model, suite)(model, arguments.rounds)
        else:
            cases = getattr(suites, suite)(arguments.rounds)
        for case in cases:
            console.print(times_table(case))
            results += case
        report.save(results, arguments.output)
    console.print(f"JSON and plots are in {arguments.output}")
