"""Read documents once, compress them, and answer questions about them."""

from __future__ import annotations

import argparse
import io
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from tightkv import StoreWarning
from tightkv._cli._arguments import add_model_arguments, add_recent, fraction, positive
from tightkv._cli._files_and_questions import STANDARD_INPUT, files_and_questions
from tightkv._cli._model_name import transformers_source
from tightkv._cli._readers import read_files
from tightkv._cli._terminal import note
from tightkv._cli._typing import take_input_from_terminal, typed_questions
from tightkv._cli.store import documents_folder
from tightkv._core import DEFAULT_POLICY, DEFAULT_RECENT, FORMATS

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from tightkv.transformers import Context, Conversation

_MODEL = "ibm-granite/granite-4.0-350m"
# Under its template's own system prompt, that model declines most questions about a short note.
_SYSTEM_PROMPT = (
    "The user gives a document and then asks a question about it. "
    "The answer is in the document. Give that answer."
)
_KEEP_WITH_POLICY = 0.25


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", metavar="FILE", help="plain text, PDF, HTML or DOCX; - is standard input")
    add(
        "questions",
        nargs="*",
        metavar="QUESTION",
        help="or another file; without any question, you type them, and they form a conversation",
    )
    add_model_arguments(parser, model=_MODEL, dtype="auto")
    add("--system", metavar="TEXT", help="the system prompt (default: one that suits the model)")
    add("--format", choices=FORMATS, default="int4", help="(default: %(default)s)")
    add("--keep", type=fraction, help="fraction of tokens (default: all, or 0.25 with --policy)")
    add("--policy", help=f"what chooses those tokens (default: {DEFAULT_POLICY})")
    add_recent(parser, DEFAULT_RECENT)
    add("--max-new-tokens", type=positive, default=256, metavar="N", help="(default: %(default)s)")
    add("--no-store", action="store_true", help="neither use nor add to the 2 GB of documents kept")


def run(arguments: argparse.Namespace) -> None:
    files, questions = files_and_questions(arguments.file, arguments.questions)
    transformers_source(arguments.model)
    text = read_files(files)
    if STANDARD_INPUT in files and not questions:
        take_input_from_terminal()

    may_decline = arguments.model == _MODEL and not arguments.system
    arguments.system = _SYSTEM_PROMPT if may_decline else arguments.system or None
    model, tokenizer = _model_for(text, arguments)
    context = _read(model, tokenizer, text, arguments, len(files))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # An answer may not fit the locale's encoding.
    answer = partial(_print_answer, model, tokenizer, arguments.max_new_tokens, may_decline)
    if questions or not sys.stdin.isatty():
        for question in questions or filter(None, map(str.strip, sys.stdin)):
            answer(context, question)
    else:
        _converse(context, answer, arguments.max_new_tokens)


def _model_for(
    text: str, arguments: argparse.Namespace
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """A text that is too long is refused before the weights are fetched."""
    from tightkv._cli._model import load_config, load_tokenizer, load_weights
    from tightkv.transformers._documents.chat import ChatFormat
    from tightkv.transformers._lengths import length_limit

    limit = length_limit(load_config(arguments.model))
    tokenizer = load_tokenizer(arguments.model)
    ChatFormat(tokenizer, arguments.system).opening(text, limit)
    return load_weights(arguments.model, arguments.dtype), tokenizer


def _read(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    text: str,
    arguments: argparse.Namespace,
    files: int,
) -> Context:
    from tightkv._cli._progress import progress_bar
    from tightkv._measure.quality.setting import float16_bytes
    from tightkv.transformers._documents.context import Context
    from tightkv.transformers._policies import safe_keep

    keep = arguments.keep or (_KEEP_WITH_POLICY if arguments.policy else None)
    with progress_bar() as bar, warnings.catch_warnings(record=True) as troubles:
        warnings.simplefilter("always", StoreWarning)
        task = bar.add_task("Reading", total=None)
        context = Context(
            model,
            tokenizer,
            text,
            system=arguments.system,
            format=arguments.format,
            keep=keep,
            policy=arguments.policy,
            recent=arguments.recent,
            store=None if arguments.no_store else documents_folder(),
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    for warning in dict.fromkeys(str(trouble.message) for trouble in troubles):
        note(f"Warning: {warning}")
    tokens = context.cache.get_seq_length()
    note(
        f"Read {tokens:,} tokens{f' of {files} files' if files > 1 else ''} "
        f"into {context.stats().bytes / 1e6:.1f} MB; "
        f"a float16 cache takes {float16_bytes(model, tokens) / 1e6:.1f} MB."
    )
    kept = safe_keep(keep, tokens, arguments.recent) or 1
    if keep and kept > keep:
        note(f"Kept {kept:.0%} of them, since {100 * keep:g}% of so few would lose answers.")
    return context


def _print_answer(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    max_new_tokens: int,
    may_decline: bool,
    asked: Context | Conversation,
    question: str,
) -> None:
    from tightkv._cli._answer_printer import AnswerPrinter
    from tightkv._cli._declining import DECLINING, lacks_answer

    if may_decline and lacks_answer(asked, question):
        print(DECLINING, flush=True)  # It joins no conversation, where it would invite more.
        return
    printer = AnswerPrinter(tokenizer)
    try:
        asked.ask(question, max_new_tokens=max_new_tokens, streamer=printer)
    except KeyboardInterrupt:
        printer.end()  # type: ignore[no-untyped-call]
        raise
    ends = model.generation_config.eos_token_id
    if ends is not None and printer.tokens[-1] not in (ends if isinstance(ends, list) else [ends]):
        if len(printer.tokens) == max_new_tokens:
            note(f"The answer was cut at {max_new_tokens} tokens; --max-new-tokens allows more.")
        else:
            note("The answer was cut at the model's last position; a shorter text allows more.")


def _converse(
    context: Context, answer: Callable[[Conversation, str], None], max_new_tokens: int
) -> None:
    """Nothing that goes wrong with one question makes someone wait for a second reading."""
    from tightkv.transformers import Conversation

    conversation = Conversation(context)
    for question in typed_questions():
        try:
            _make_room(conversation, question, max_new_tokens)
            answer(conversation, question)
        except KeyboardInterrupt:
            note("Stopped.")
        except ValueError as error:
            note(str(error))


def _make_room(conversation: Conversation, question: str, max_new_tokens: int) -> None:
    """Forgets the oldest turns while the answer would not fit, if the question fits at all."""
    turns = conversation.turns
    for first in range(len(turns) + 1):
        conversation.turns = turns[first:]
        room = conversation.room(question)
        if room is None or room >= max_new_tokens:
            break
    if room is not None and room < 1:
        conversation.turns = turns
    elif first:
        note(f"The model is full, so it has forgotten {first} of {len(turns)} earlier questions.")
