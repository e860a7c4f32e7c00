"""Tells the files among the arguments of `tightkv ask` from the questions."""

import difflib
import os
import re
from collections.abc import Sequence

from tightkv._cli._terminal import note

STANDARD_INPUT = "-"

_SUFFIX = re.compile(r"[\w*](\.[A-Za-z]\w{0,7})\Z")
_DOCUMENT_SUFFIXES = {".csv", ".docx", ".htm", ".html", ".log", ".md", ".pdf", ".rst", ".txt"}
_PATH_START = ("./", "../", "~/")


def files_and_questions(first_file: str, others: Sequence[str]) -> tuple[list[str], list[str]]:
    """Whatever exists is a file. A name that seems mistyped is refused, not asked."""
    if not _exists(first_file):
        hint = _did_you_mean(first_file) or "name a file first, or - for standard input"
        raise ValueError(f"cannot read {first_file}: No such file or directory; {hint}")
    files = [first_file, *filter(_exists, others)]
    questions = [argument for argument in others if argument not in files]
    suffixes = _DOCUMENT_SUFFIXES | {_suffix(file) for file in files} - {""}
    for question in questions:
        if not question.strip():
            raise ValueError("a question is empty, expected some words")
        if not question.rstrip().endswith("?"):
            _check_is_no_file_name(question, suffixes)
    return list(dict.fromkeys(files)), questions


def _check_is_no_file_name(question: str, document_suffixes: set[str]) -> None:
    folder, suffix = os.path.dirname(question), _suffix(question)
    one_word = len(question.split()) == 1
    in_folder = os.path.isdir(folder) and (one_word or bool(suffix))
    hint = _did_you_mean(question) if suffix or one_word else None
    if (
        in_folder
        or (hint and suffix)
        or (one_word and (suffix in document_suffixes or question.startswith(_PATH_START)))
    ):
        raise ValueError(
            f"cannot read {question}: No such file or directory; "
            f"{hint or 'check the name.'} If it is a question, end it with a question mark"
        )
    if suffix or hint:
        note(f"There is no file named {question}, so it is taken for a question.")


def _did_you_mean(path: str) -> str | None:
    folder, name = os.path.split(path)
    try:
        names = os.listdir(folder or ".")
    except OSError:
        return None
    # "Summarize notes.txt" speaks of a file, and is no misspelling of it.
    names = [other for other in names if not name.endswith(f" {other}")]
    closest = difflib.get_close_matches(name, names, n=1, cutoff=0.8)
    return f"did you mean {os.path.join(folder, closest[0])}?" if closest else None


def _exists(argument: str) -> bool:
    return argument == STANDARD_INPUT or os.path.lexists(argument)


def _suffix(name: str) -> str:
    match = _SUFFIX.search(name)
    return match[1].lower() if match else ""
