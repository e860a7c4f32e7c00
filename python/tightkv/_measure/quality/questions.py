"""Contexts with questions, and the JSON Lines file in which a user gives them."""

import json
import re
import unicodedata
from dataclasses import dataclass
from typing import Any

ANSWER_TOKENS = 64
_EXAMPLE = '{"context": "...", "question": "...", "answer": "..."}'


@dataclass(frozen=True)
class Question:
    text: str
    expected: list[str]
    needs_all: bool  # Each of `expected` earns its share. Otherwise any one earns everything.
    answer_tokens: int
    source: str  # For messages.
    answer_start: str = ""  # Put in the model's mouth.

    def mark(self, answer: str) -> float:
        found = [_plain(text) in _plain(answer) for text in self.expected]
        return sum(found) / len(found) if self.needs_all else float(any(found))


@dataclass(frozen=True)
class Task:
    name: str
    context: str
    questions: list[Question]


def parse_questions(text: str, file: str, answer_tokens: int = ANSWER_TOKENS) -> list[Task]:
    """Lines with the same context and task become one `Task`, which is read once."""
    tasks: dict[tuple[str, str], list[Question]] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        source = f"{file}, line {number}"
        record = _record(line, source)
        context, question = (_text(record, name, source) for name in ("context", "question"))
        name = _text(record, "task", source) if "task" in record else "questions"
        asked = Question(question, _answers(record, source), False, answer_tokens, source)
        tasks.setdefault((name, context), []).append(asked)
    return [Task(name, context, questions) for (name, context), questions in tasks.items()]


def _record(line: str, source: str) -> dict[str, Any]:
    try:
        record = json.loads(line, parse_int=str, parse_float=str)
    except (json.JSONDecodeError, RecursionError) as error:
        reason = getattr(error, "msg", "it is nested too deeply")
        raise ValueError(
            f"{source} is not JSON ({reason}); put one object on each line, as in {_EXAMPLE}"
        ) from None
    if not isinstance(record, dict):
        raise ValueError(f"{source} is not a JSON object; put one on each line, as in {_EXAMPLE}")
    return record


def _is_text(value: object) -> bool:
    return (
        isinstance(value, str) and bool(value.strip()) and not re.search("[\ud800-\udfff]", value)
    )


def _text(record: dict[str, Any], name: str, source: str) -> str:
    if not _is_text(record.get(name)):
        found = f"{name} is {record[name]!a:.60}" if name in record else f"there is no {name}"
        raise ValueError(f"{source}: {found}, expected some text, as in {_EXAMPLE}")
    return unicodedata.normalize("NFC", record[name])


def _answers(record: dict[str, Any], source: str) -> list[str]:
    given = record.get("answer", record.get("answers"))
    answers = given if isinstance(given, list) else [given]
    if not answers or not all(map(_is_text, answers)):
        found = "there is no answer" if given is None else f"answer is {given!a:.60}"
        raise ValueError(f"{source}: {found}, expected some text, or a list of right answers")
    return [str(answer) for answer in answers]


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())
