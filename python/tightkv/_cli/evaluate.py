"""Measure what formats and policies cost a model: KL, and recall of facts hidden in a text."""

from __future__ import annotations

import argparse
import itertools
from pathlib import Path
from typing import TYPE_CHECKING

from tightkv._cli._arguments import RECENT_HELP, add_model_arguments, count, fraction, positive
from tightkv._cli._document import read_document
from tightkv._core import FORMATS

if TYPE_CHECKING:
    from tightkv._measure.quality.setting import Setting

_MEASURES = ("kl", "recall")
_DEFAULT = " (default: %(default)s)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="the text to measure on")
    add_model_arguments(parser)
    add("--measure", nargs="+", choices=_MEASURES, default=_MEASURES, help="(default: both)")
    add("--output", type=Path, default="results", metavar="FOLDER", help=_DEFAULT)

    add = parser.add_argument_group("caches", "Every combination is measured.").add_argument
    add("--format", nargs="+", choices=FORMATS, default=["int8", "int4"], help=_DEFAULT)
    add("--keep", nargs="+", type=fraction, default=[1.0], help="fractions of tokens" + _DEFAULT)
    add("--policy", nargs="+", help="such as kvzip or echo:ahead=64 (default: as for ask)")
    add("--value-format", choices=FORMATS, help="(default: the keys' format)")
    add("--recent", type=count, metavar="N", help=RECENT_HELP)
    add("--sinks", type=count, metavar="N", help="first tokens kept exact (default: 4)")

    add = parser.add_argument_group("KL").add_argument
    add("--kl-windows", type=positive, default=4, metavar="N", help=_DEFAULT)
    add("--kl-tokens", type=positive, default=2048, metavar="N", help="in a window" + _DEFAULT)
    add("--tokens-per-call", type=positive, default=64, metavar="N", help=_DEFAULT)

    add = parser.add_argument_group("recall").add_argument
    add("--contexts", type=positive, default=4, metavar="N", help=_DEFAULT)
    add("--recall-tokens", type=positive, default=4000, metavar="N", help="in each" + _DEFAULT)
    add("--facts", type=positive, default=20, metavar="N", help="in each" + _DEFAULT)
    add("--free-answers", type=count, default=0, metavar="N", help="in each" + _DEFAULT)
    add("--seed", type=int, default=0, metavar="N", help=_DEFAULT)


def run(arguments: argparse.Namespace) -> None:
    text = read_document(arguments.file)

    from tightkv._cli._model import load_model
    from tightkv._cli._progress import progress_bar
    from tightkv._measure.quality.kl import KlMethod
    from tightkv._measure.quality.recall import RecallMethod
    from tightkv._measure.quality.report import write_report
    from tightkv._measure.quality.study import Study
    from tightkv.transformers._context import default_policy

    kl = KlMethod(arguments.kl_windows, arguments.kl_tokens, arguments.tokens_per_call)
    recall = RecallMethod(
        arguments.contexts,
        arguments.recall_tokens,
        arguments.facts,
        arguments.free_answers,
        arguments.seed,
    )
    model, tokenizer = load_model(arguments.model, arguments.dtype)
    study = Study(
        model,
        tokenizer,
        text,
        _settings(arguments, arguments.policy or [default_policy(model, {})]),
        kl if "kl" in arguments.measure else None,
        recall if "recall" in arguments.measure else None,
    )
    arguments.output.mkdir(parents=True, exist_ok=True)
    with progress_bar() as bar:
        task = bar.add_task("Measuring", total=study.steps)
        findings = study.run(on_step=lambda: bar.advance(task))
    print(write_report(findings, arguments.output))
    print(f"Saved in {arguments.output}")


def _settings(arguments: argparse.Namespace, policies: list[str]) -> list[Setting]:
    from tightkv._measure.quality.setting import Setting

    given = {name: getattr(arguments, name) for name in ("value_format", "recent", "sinks")}
    options = {name: value for name, value in given.items() if value is not None}
    if arguments.policy and min(arguments.keep) == 1:
        raise ValueError("--policy has no effect when all tokens are kept; add --keep, as in 0.25")
    combinations = itertools.product(arguments.format, policies, arguments.keep)
    settings = (
        Setting(format, policy if keep < 1 else None, keep, options)
        for format, policy, keep in combinations
    )
    return list({setting.label: setting for setting in settings}.values())
