"""`tightkv eval` on a user's questions, and on RULER's tasks."""

import collections
import json
import re

import pytest

from tightkv._measure.quality.questions import Question, parse_questions
from tightkv._measure.quality.ruler import RulerMethod, ruler_tasks
from tightkv._measure.quality.tasks import make_readings
from tightkv.transformers import Context
from tightkv.transformers._documents.chat import ChatFormat
from tiny_models import byte_tokenizer, prose, tiny_model

RECORDS = [
    {"context": f"Café.\n{prose(12)}", "question": "Which pier?", "answer": 7},
    {"context": prose(14), "question": "Which boat?", "answers": ["one", "two"], "task": "boats"},
    {"context": f"Café.\n{prose(12)}", "question": "When?", "answer": "noon"},
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
CLEAN = "\n".join(LINES) + "\n"


@pytest.fixture
def evaluate(tightkv_command, tmp_path):
    def run(content, *arguments):
        (tmp_path / "mine.jsonl").write_bytes(content)
        options = ["--format", "int4", "--recent", 16, "--answer-tokens", 4, "--output", tmp_path]
        status, _, errors = tightkv_command("eval", tmp_path / "mine.jsonl", *options, *arguments)
        return errors if status else json.loads((tmp_path / "quality.json").read_text())["tasks"]

    return run


def test_the_full_caches_answers_are_a_contexts_and_are_marked(evaluate):
    model, tokenizer = tiny_model(), byte_tokenizer()
    context = Context(model, tokenizer, prose(12), format="exact")
    said = context.ask("Which pier?", max_new_tokens=4)
    records = [{"context": prose(12), "question": "Which pier?", "answer": x} for x in (said, "no")]
    full, evicted = evaluate("\n".join(map(json.dumps, records)).encode(), "--keep", 0.25)
    assert [(x["text"], x["score"]) for x in full["answers"]] == [(said, 1), (said, 0)]
    assert full["answers_kl"] == 0 < evicted["answers_kl"]
    assert evicted["bytes"] < full["bytes"]


def test_a_file_as_editors_save_it_gives_the_same_result(evaluate):
    untidy = "\r\n\r\n".join(["", *LINES, "  "])
    results = [evaluate(x) for x in (CLEAN.encode(), *map(untidy.encode, ["utf-8-sig", "utf-16"]))]
    assert results[0] == results[1] == results[2]
    assert len(results[0][0]["answers"]) == 3


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"context": "a", "question": "b", "answer": "c",}', "is not JSON"),
        ("[" * 100_000, "is not JSON"),
        ('["a", "b", "c"]', "is not a JSON object"),
        ('{"question": "b", "answer": "c"}', "there is no context"),
        ('{"context": "a", "question": " ", "answer": "c"}', "question is ' '"),
        ('{"context": "a", "question": "b"}', "there is no answer"),
        ('{"context": "a", "question": "b", "answer": []}', "answer is []"),
        ('{"context": "\\ud800", "question": "b", "answer": "c"}', "context is"),
        (json.dumps({"context": prose(200), "question": "b", "answer": "c"}), "2,048"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named_by_its_number(evaluate, line, message):
    errors = evaluate(f"\r\n{LINES[0]}\r\n\r\n{line}\r\n".encode())
    assert errors.count("\n") == 1
    assert "mine.jsonl, line 4" in errors
    assert message in errors


def test_the_question_is_read_before_eviction_or_after():
    model, tokenizer = tiny_model(), byte_tokenizer()
    tasks = parse_questions(CLEAN, "mine.jsonl")
    after, before = (make_readings(model, ChatFormat(tokenizer), tasks, x) for x in (False, True))
    assert [len(reading.questions) for reading in after] == [2, 1]
    assert not any("Which" in tokenizer.decode(reading.tokens) for reading in after)
    assert [tokenizer.decode(reading.tokens)[-5:] for reading in before] == [
        "pier?",
        "When?",
        "boat?",
    ]


def test_an_answer_is_marked_by_what_it_contains():
    any_one, each = (Question("", ["Pier  7", "noon"], x, 1, "") for x in (False, True))
    assert [any_one.mark(x) for x in ("At pier\n7.", "Pier 8")] == [1, 0]
    assert [each.mark(x) for x in ("At pier 7.", "NOON, pier 7")] == [0.5, 1]


@pytest.fixture(scope="module")
def ruler():
    tasks = ruler_tasks(ChatFormat(byte_tokenizer()), prose(30), RulerMethod(9000, 1))
    return {task.name: task for task in tasks}


def test_rulers_prompts_fill_their_length(ruler):
    assert len(ruler) == 11
    for task in ruler.values():
        (question,) = task.questions
        length = len(task.context + question.text + question.answer_start) + question.answer_tokens
        assert 8700 < length <= 9000


def test_rulers_answers_follow_from_the_text(ruler):
    def variables(text, question):
        known = re.findall(r"\d+", question)
        for name, origin in re.findall(r"VAR (\w+) = (?:VAR )?(\w+)", text):
            known += [name] if origin in known else []
        return known[1:]

    def most_common(words, count):
        return [word for word, _ in collections.Counter(words).most_common(count)]

    def needles(text, question):
        found = re.findall(r"for (\S+) is (\S+)\.", text)
        return [value for key, value in found if re.search(f" {key}[ ?]", question)]

    solvers = {
        "variables": variables,
        "common words": lambda text, _: most_common(text.split("\n")[-1].split()[1::2], 10),
        "frequent words": lambda text, _: most_common(text.replace("...", "").split(), 3),
    }
    for name, task in ruler.items():
        (question,) = task.questions
        solved = solvers.get(name, needles)(task.context, question.text)
        assert sorted(solved) == sorted(question.expected) != []


def test_the_command_scores_each_of_rulers_tasks(tightkv_command, document, tmp_path):
    tiny_model(max_position_embeddings=4096).save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    options = ["--measure", "ruler", "--ruler-tokens", 2500, "--ruler-samples", 1]
    options += ["--model", tmp_path / "model", "--format", "int4", "--output", tmp_path]
    status, output, _ = tightkv_command("eval", document, *options)
    assert status == 0
    assert "| multikey 3 " in output
    full, int4 = json.loads((tmp_path / "quality.json").read_text())["tasks"]
    assert len(full["answers"]) == len(int4["answers"]) == 11
