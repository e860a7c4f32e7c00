"""Questions about contexts, answered freely and marked by what the answers contain."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tightkv._measure.quality.answering import decoding_speed, greedy_answer, predictions
from tightkv._measure.quality.kl import divergence
from tightkv._measure.quality.questions import Question, Task
from tightkv._measure.quality.setting import Setting, float16_bytes
from tightkv._measure.quality.thinning import compressed, own_bytes
from tightkv.transformers import TightCache
from tightkv.transformers._documents.chat import ChatFormat
from tightkv.transformers._model import position_limit
from tightkv.transformers._prefill import prefill
from tightkv.transformers._tokens import common_length


@dataclass(frozen=True)
class TaskMethod:
    question_first: bool = False  # The question is read before eviction.
    system: str | None = None


@dataclass(frozen=True)
class Answer:
    task: str
    question: str
    text: str
    score: float  # From 0 to 1.


@dataclass(frozen=True)
class TaskResult:
    setting: Setting
    answers: list[Answer]
    answers_kl: float  # From the first setting, on the tokens of that setting's own answers.
    bytes: int  # The mean over readings, like the next.
    float16_bytes: int
    tokens_per_second: float  # Of decoding; 0 unless some setting has a working set.

    @property
    def score(self) -> float:
        """The mean over the tasks, from 0 to 1."""
        return fmean(map(fmean, self.scores().values()))

    def scores(self) -> dict[str, list[float]]:
        """Those of each task."""
        by_task: dict[str, list[float]] = {}
        for answer in self.answers:
            by_task.setdefault(answer.task, []).append(answer.score)
        return by_task


@dataclass(frozen=True)
class Reading:
    """What a cache reads before it is evicted, and for each question the rest of its prompt."""

    task: str
    tokens: list[int]
    questions: list[tuple[Question, list[int]]]


def make_readings(
    model: PreTrainedModel, chat: ChatFormat, tasks: Sequence[Task], question_first: bool
) -> list[Reading]:
    """Refuses a prompt that leaves the model no room to answer."""
    limit = position_limit(model)
    return [reading for task in tasks for reading in _readings(chat, task, limit, question_first)]


def _readings(chat: ChatFormat, task: Task, limit: int, question_first: bool) -> Iterator[Reading]:
    try:
        opening = chat.opening(task.context, limit)
    except ValueError as error:
        raise ValueError(f"{task.questions[0].source}: {error}") from None
    prompts = [chat.prompt(opening, q.text) + chat.plain(q.answer_start) for q in task.questions]
    asked = list(zip(task.questions, prompts, strict=True))
    for question, prompt in asked:
        if len(prompt) + question.answer_tokens > limit:
            raise ValueError(
                f"{question.source}: the prompt takes {len(prompt):,} tokens and the answer up to "
                f"{question.answer_tokens:,}, but the model reads at most {limit:,}; shorten them"
            )
    if question_first:
        yield from (Reading(task.name, prompt[:-1], [(q, prompt[-1:])]) for q, prompt in asked)
        return
    shared = min(common_length(opening.tokens, prompt) for prompt in prompts)
    yield Reading(task.name, opening.tokens[:shared], [(q, prompt[shared:]) for q, prompt in asked])


@dataclass
class _Tally:
    answers: list[Answer] = field(default_factory=list)
    divergences: list[float] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    speeds: list[float] = field(default_factory=list)


@torch.no_grad()
def measure_tasks(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    readings: Sequence[Reading],
    settings: Sequence[Setting],
    on_step: Callable[[], None] = lambda: None,
) -> list[TaskResult]:
    """`on_step` is called once for each reading and setting."""
    chat, tallies = ChatFormat(tokenizer), {setting.label: _Tally() for setting in settings}
    timed = any(setting.working_set < 1 for setting in settings)
    for reading in readings:
        standard: TightCache | None = None
        standard_answers: list[list[int]] = []
        read = partial(prefill, model, tokens=reading.tokens)
        for setting, cache in compressed(model, chat, settings, read):
            tally = tallies[setting.label]
            tally.sizes.append(own_bytes(cache))
            first_prompt = reading.questions[0][1]
            tally.speeds.append(decoding_speed(model, cache, first_prompt) if timed else 0)
            for index, (question, prompt) in enumerate(reading.questions):
                tokens = greedy_answer(model, tokenizer, cache, prompt, question.answer_tokens)
                text = str(tokenizer.decode(tokens, skip_special_tokens=True))
                tally.answers.append(Answer(reading.task, question.text, text, question.mark(text)))
                if standard is None:
                    standard_answers.append(tokens)
                    continue
                forced = prompt, standard_answers[index]
                pair = (predictions(model, each, *forced) for each in (standard, cache))
                tally.divergences += divergence(*pair).tolist()
            standard = cache if standard is None else standard
            on_step()
    dense = round(fmean(float16_bytes(model, len(reading.tokens)) for reading in readings))
    return [
        TaskResult(
            setting,
            x.answers,
            fmean(x.divergences or [0]),
            round(fmean(x.sizes)),
            dense,
            fmean(x.speeds),
        )
        for setting, x in zip(settings, tallies.values(), strict=True)
    ]
