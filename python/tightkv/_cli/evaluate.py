"""Measure what formats, policies and working sets cost a model: KL, recall, RULER or questions."""

from __future__ import annotations

import argparse
import itertools
from pathlib import Path
from typing import TYPE_CHECKING

from tightkv._cli import _evaluate_gguf
from tightkv._cli._arguments import add_model_arguments, add_recent, count, fraction, positive
from tightkv._cli._document import read_document
from tightkv._cli._model_name import names_gguf, transformers_source
from tightkv._core import DEFAULT_POLICY, FORMATS, WHOLE_TOKENS
from tightkv._measure import shares
from tightkv._measure.quality.questions import ANSWER_TOKENS, parse_questions

if TYPE_CHECKING:
    from tightkv._measure.quality.setting import Setting

_MEASURES = ("kl", "recall", "ruler", "questions")
_DEFAULT = " (default: %(default)s)"
_LENGTHS = {"kl_tokens": _evaluate_gguf.KL_TOKENS, "recall_tokens": 4000, "ruler_tokens": 4000}
_ROOM_TO_ANSWER = 256
_SCORED_WITH_WORKING_SET = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file",
        type=Path,
        metavar="FILE",
        help="a text to measure on, or a .jsonl file of questions",
    )
    add_model_arguments(parser)
    add("--measure", nargs="+", choices=_MEASURES, help="(default: kl and recall, or questions)")
    add("--output", type=Path, default="results", metavar="FOLDER", help=_DEFAULT)

    add = parser.add_argument_group("caches", "Every combination is measured.").add_argument
    add("--format", nargs="+", choices=FORMATS, default=["int8", "int4"], help=_DEFAULT)
    add("--keep", nargs="+", type=fraction, default=[1.0], help="fractions of tokens" + _DEFAULT)
    add(
        "--policy",
        nargs="+",
        help=f"as in kvzip, echo:ahead=64 or mine.py:score (default: {DEFAULT_POLICY})",
    )
    add(
        "--working-set",
        nargs="+",
        type=fraction,
        metavar="SHARE",
        help=f"shares that decoding reads; texts then have {shares.TOKENS:,} tokens by default",
    )
    add("--budget", type=positive, metavar="N", help="tokens a head, evicted while reading")
    add("--value-format", choices=FORMATS, help="(default: the keys' format)")
    add_recent(parser)
    add("--sinks", type=count, metavar="N", help="first tokens kept exact (default: 4)")
    add(
        "--skip-values",
        nargs="+",
        choices=("no", "yes"),
        help="leave unread the values that get next to no weight (default: at 4 bits and below)",
    )

    add = parser.add_argument_group("KL").add_argument
    add("--kl-windows", type=positive, default=4, metavar="N", help=_DEFAULT)
    add(
        "--kl-tokens",
        type=positive,
        metavar="N",
        help=f"in a window (default: {_LENGTHS['kl_tokens']})",
    )
    add("--kl-scored", type=positive, metavar="N", help="last tokens of a window (default: half)")
    add("--tokens-per-call", type=positive, default=64, metavar="N", help=_DEFAULT)

    add = parser.add_argument_group("recall").add_argument
    add("--contexts", type=positive, default=4, metavar="N", help=_DEFAULT)
    add(
        "--recall-tokens",
        type=positive,
        metavar="N",
        help=f"in each (default: {_LENGTHS['recall_tokens']})",
    )
    add("--facts", type=positive, default=20, metavar="N", help="in each" + _DEFAULT)
    add("--free-answers", type=count, default=0, metavar="N", help="in each" + _DEFAULT)
    add("--seed", type=int, default=0, metavar="N", help="for RULER too" + _DEFAULT)

    add = parser.add_argument_group("RULER and questions").add_argument
    add("--ruler-tokens", type=positive, metavar="N", help=f"(default: {_LENGTHS['ruler_tokens']})")
    add("--ruler-samples", type=positive, default=5, metavar="N", help="of each task" + _DEFAULT)
    add("--answer-tokens", type=positive, default=ANSWER_TOKENS, metavar="N", help=_DEFAULT)
    add("--question-first", action="store_true", help="read the question before evicting")
    add("--system", metavar="TEXT", help="a system prompt")


def run(arguments: argparse.Namespace) -> None:
    _check_long_enough(arguments)
    if names_gguf(arguments.model):
        parser = argparse.ArgumentParser()
        add_arguments(parser)
        return _evaluate_gguf.run(arguments, parser.parse_args(["FILE"]))
    transformers_source(arguments.model)
    if arguments.policy and min(arguments.keep) == 1 and not arguments.budget:
        raise ValueError(
            "--policy has no effect when all tokens are kept; add --keep, as in 0.25, or --budget"
        )
    text, measures = read_document(arguments.file), _measures(arguments)
    tasks = []
    if "questions" in measures:
        tasks = parse_questions(text, str(arguments.file), arguments.answer_tokens)

    from tightkv._cli._model import load_model
    from tightkv._cli._progress import progress_bar
    from tightkv._measure.quality.kl import KlMethod
    from tightkv._measure.quality.recall import RecallMethod
    from tightkv._measure.quality.report import write_report
    from tightkv._measure.quality.study import Study
    from tightkv._measure.quality.tasks import TaskMethod
    from tightkv.transformers._documents.chat import ChatFormat
    from tightkv.transformers._model import position_limit

    settings = _settings(arguments)
    model, tokenizer = load_model(arguments.model, arguments.dtype)
    _fill_in_lengths(arguments, position_limit(model))
    _check_long_enough(arguments)
    kl = KlMethod(
        arguments.kl_windows, arguments.kl_tokens, arguments.tokens_per_call, arguments.kl_scored
    )
    recall = RecallMethod(
        arguments.contexts,
        arguments.recall_tokens,
        arguments.facts,
        arguments.free_answers,
        arguments.seed,
    )
    if "ruler" in measures:
        from tightkv._measure.quality.ruler import RulerMethod, ruler_tasks

        ruler = RulerMethod(arguments.ruler_tokens, arguments.ruler_samples, arguments.seed)
        if ruler.tokens > position_limit(model):
            raise ValueError(
                f"RULER's prompts have {ruler.tokens:,} tokens, but the model reads at most "
                f"{position_limit(model):,}; lower --ruler-tokens"
            )
        tasks = ruler_tasks(ChatFormat(tokenizer, arguments.system), text, ruler)
    study = Study(
        model,
        tokenizer,
        text,
        settings,
        kl if "kl" in measures else None,
        recall if "recall" in measures else None,
        TaskMethod(arguments.question_first, arguments.system) if tasks else None,
        tasks,
    )
    arguments.output.mkdir(parents=True, exist_ok=True)
    with progress_bar() as bar:
        task = bar.add_task("Measuring", total=study.steps)
        findings = study.run(on_step=lambda: bar.advance(task))
    print(write_report(findings, arguments.output))
    print(f"Saved in {arguments.output}")


def _check_long_enough(arguments: argparse.Namespace) -> None:
    for name in _LENGTHS if arguments.working_set else ():
        if (tokens := getattr(arguments, name)) is not None and tokens <= WHOLE_TOKENS:
            raise ValueError(
                f"--{name.replace('_', '-')} is {tokens:,}, but up to {WHOLE_TOKENS:,} tokens are "
                "read whole, so --working-set would have no effect; raise it"
            )


def _fill_in_lengths(arguments: argparse.Namespace, model_limit: int) -> None:
    for name, default in _LENGTHS.items():
        if getattr(arguments, name) is None:
            long = min(shares.TOKENS, model_limit - _ROOM_TO_ANSWER)
            setattr(arguments, name, long if arguments.working_set else default)
    if arguments.working_set and arguments.kl_scored is None:
        arguments.kl_scored = _SCORED_WITH_WORKING_SET


def _measures(arguments: argparse.Namespace) -> set[str]:
    has_questions = arguments.file.suffix.lower() in (".jsonl", ".ndjson")
    of_a_text = ["recall"] if arguments.working_set else ["kl", "recall"]
    measures = set(arguments.measure or (["questions"] if has_questions else of_a_text))
    if "questions" in measures and len(measures) > 1:
        raise ValueError(
            "--measure questions takes a file of questions, and the others a text; run them apart"
        )
    return measures


def _settings(arguments: argparse.Namespace) -> list[Setting]:
    from tightkv._measure.quality.setting import Setting

    names = ("value_format", "recent", "sinks", "budget")
    options = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    policies = arguments.policy or [DEFAULT_POLICY]
    skips = [{"skip_values": answer == "yes"} for answer in arguments.skip_values or ()] or [{}]
    settings = (
        Setting(
            format, policy if keep < 1 or arguments.budget else None, keep, options | skip, read
        )
        for format, skip, policy, keep, read in itertools.product(
            arguments.format, skips, policies, arguments.keep, [1, *(arguments.working_set or ())]
        )
    )
    return list({setting.label: setting for setting in settings}.values())
