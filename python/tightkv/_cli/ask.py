"""Read a document once, compress it, and answer questions about it."""

import argparse
import io
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from platformdirs.unix import Unix

from tightkv import StoreWarning
from tightkv._cli._arguments import add_model_arguments, count, fraction, positive
from tightkv._cli._document import read_document
from tightkv._core import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE", help="plain text in UTF-8, UTF-16 or Windows-1252")
    add("questions", nargs="*", metavar="QUESTION", help="without any, each line typed is one")
    add_model_arguments(parser)
    add("--format", choices=FORMATS, default="int4", help="(default: %(default)s)")
    add("--keep", type=fraction, default=0.25, help="fraction of tokens (default: %(default)s)")
    add("--policy", help="what chooses those tokens (default: echo, or keydiff without RoPE)")
    add("--recent", type=count, default=128, help="newest tokens kept exact (default: %(default)s)")
    add("--max-new-tokens", type=positive, default=256, metavar="N", help="(default: %(default)s)")
    add("--no-store", action="store_true", help="neither use nor add to the 2 GB of documents kept")


def run(arguments: argparse.Namespace) -> None:
    text = read_document(arguments.file).strip()

    from transformers import TextStreamer

    from tightkv._cli._model import load_model
    from tightkv._cli._progress import progress_bar
    from tightkv._measure.quality.setting import float16_bytes
    from tightkv.transformers import Context

    model, tokenizer = load_model(arguments.model, arguments.dtype)
    with progress_bar() as bar, warnings.catch_warnings(record=True) as troubles:
        warnings.simplefilter("always", StoreWarning)
        task = bar.add_task("Reading", total=None)
        context = Context(
            model,
            tokenizer,
            text,
            format=arguments.format,
            keep=arguments.keep,
            policy=arguments.policy,
            recent=arguments.recent,
            store=None if arguments.no_store else _store_directory(),
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    for warning in dict.fromkeys(str(trouble.message) for trouble in troubles):
        _note(f"Warning: {warning}")
    tokens = context.cache.get_seq_length()
    _note(
        f"Read {tokens:,} tokens into {context.stats().bytes / 1e6:.1f} MB; "
        f"a float16 cache takes {float16_bytes(model, tokens) / 1e6:.1f} MB."
    )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # An answer may not fit the locale's encoding.
    for question in arguments.questions or _typed_questions():
        streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        try:
            context.ask(question, max_new_tokens=arguments.max_new_tokens, streamer=streamer)
        except ValueError as error:
            if arguments.questions or not sys.stdin.isatty():
                raise
            _note(str(error))  # Someone typing should not have to wait for a second reading.


def _store_directory() -> Path:
    """By the XDG rules on macOS too, where users already have stores."""
    return Unix("tightkv").user_cache_path


def _typed_questions() -> Iterator[str]:
    """The lines of standard input that are not blank."""
    typing = sys.stdin.isatty()
    if typing:
        _note("Type a question, or Ctrl-D to leave.")
    while True:
        if typing:
            _note("> ", end="")
        line = sys.stdin.readline()
        if not line:
            return
        if line.strip():
            yield line.strip()


def _note(message: str, end: str = "\n") -> None:
    print(message, end=end, file=sys.stderr, flush=True)
