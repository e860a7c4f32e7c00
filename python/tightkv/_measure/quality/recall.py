"""Whether a model still finds facts in a context that was compressed before any question."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tightkv._measure.quality.answering import chosen, decoding_speed, greedy_answer, predictions
from tightkv._measure.quality.facts import Fact, hide_facts, invent_facts
from tightkv._measure.quality.kl import divergence
from tightkv._measure.quality.setting import Setting, float16_bytes
from tightkv._measure.quality.thinning import Positions, compressed, held_positions, own_bytes
from tightkv.transformers import TightCache
from tightkv.transformers._documents.chat import ChatFormat
from tightkv.transformers._model import position_limit
from tightkv.transformers._prefill import prefill

_QUOTE_TOKENS = 72
_QUOTE_CUE = 12  # The first tokens of a quote only tell the model where it is.
_QUOTE_REQUEST = "Quote a passage of the text."
_FREE_ANSWER_TOKENS = 32
_ROOM_TO_ANSWER = 128


@dataclass(frozen=True)
class RecallMethod:
    contexts: int = 4
    tokens: int = 4000
    facts: int = 20  # In each context.
    free_answers: int = 0  # Facts in each context that are also asked for with no forced start.
    seed: int = 0


@dataclass(frozen=True)
class Haystack:
    text: str
    facts: list[Fact]
    quote: list[int]


@dataclass(frozen=True)
class Score:
    right: int = 0
    total: int = 0

    @staticmethod
    def of(marks: list[bool]) -> "Score":
        return Score(sum(marks), len(marks))

    def __add__(self, other: "Score") -> "Score":
        return Score(self.right + other.right, self.total + other.total)

    def __str__(self) -> str:
        return f"{self.right}/{self.total}"


@dataclass(frozen=True)
class RecallResult:
    setting: Setting
    facts: Score
    quoted_tokens: Score
    free_answers: Score
    answers_kl: float  # From the first setting, on the tokens of the facts that are not forced.
    bytes: int  # The mean over contexts, like the next.
    float16_bytes: int
    held: Positions  # In the first context.
    tokens_per_second: float  # Of decoding; 0 unless some setting has a working set.


def make_haystacks(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str, method: RecallMethod
) -> list[Haystack]:
    """Random stretches of `text` with facts in them, each a prompt of about `method.tokens`."""
    longest = position_limit(model) - _ROOM_TO_ANSWER
    if method.tokens > longest:
        raise ValueError(
            f"recall contexts have {method.tokens:,} tokens, but this model has room for "
            f"{longest:,} and an answer; lower --recall-tokens"
        )
    chat = ChatFormat(tokenizer)
    tokens = chat.plain(text)
    if len(tokens) < method.tokens:
        raise ValueError(
            f"the text has {len(tokens):,} tokens, but a recall context needs {method.tokens:,}; "
            "give a longer one, or lower --recall-tokens"
        )
    haystacks = []
    for index in range(method.contexts):
        rng = random.Random(f"{method.seed}/{index}")
        facts = invent_facts(method.facts, rng)
        filler = method.tokens - len(chat.document("".join(f" {fact.answer}." for fact in facts)))
        if filler < _QUOTE_TOKENS:
            raise ValueError(
                f"{method.facts} facts leave no room for text in {method.tokens:,} tokens; "
                "lower --facts or raise --recall-tokens"
            )
        stretch = str(tokenizer.decode(_random_run(tokens, filler, rng)))
        hidden = hide_facts(stretch, facts, rng)
        quote = _random_run(chat.plain(hidden), _QUOTE_TOKENS, rng)
        haystacks.append(Haystack(hidden, facts, quote))
    return haystacks


@torch.no_grad()
def measure_recall(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    haystacks: Sequence[Haystack],
    settings: Sequence[Setting],
    free_answers: int,
    on_step: Callable[[], None] = lambda: None,
) -> list[RecallResult]:
    """`on_step` is called once for each haystack and setting."""
    chat = ChatFormat(tokenizer)
    results: dict[str, list[RecallResult]] = {setting.label: [] for setting in settings}
    for haystack in haystacks:
        exam = _Exam(model, tokenizer, chat, haystack, free_answers)
        timed = any(setting.working_set < 1 for setting in settings)
        read = partial(prefill, model, tokens=exam.opening.settled)
        for setting, cache in compressed(model, chat, settings, read):
            results[setting.label].append(exam.sit(setting, cache, timed))
            on_step()
    return [combine(parts) for parts in results.values()]


def combine(parts: Sequence[RecallResult]) -> RecallResult:
    """One setting's result over several contexts."""
    return RecallResult(
        parts[0].setting,
        facts=sum((part.facts for part in parts), Score()),
        quoted_tokens=sum((part.quoted_tokens for part in parts), Score()),
        free_answers=sum((part.free_answers for part in parts), Score()),
        answers_kl=fmean(part.answers_kl for part in parts),
        bytes=sum(part.bytes for part in parts) // len(parts),
        float16_bytes=sum(part.float16_bytes for part in parts) // len(parts),
        held=parts[0].held,
        tokens_per_second=fmean(part.tokens_per_second for part in parts),
    )


def _random_run(tokens: list[int], length: int, rng: random.Random) -> list[int]:
    start = rng.randrange(len(tokens) - length + 1)
    return tokens[start : start + length]


class _Exam:
    """The questions on one haystack. The first cache to sit it sets the standard for the KL."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        chat: ChatFormat,
        haystack: Haystack,
        free_answers: int,
    ) -> None:
        self.opening = chat.opening(haystack.text)
        self._model, self._tokenizer, self._chat = model, tokenizer, chat
        self._haystack, self._free_answers = haystack, free_answers
        self._standard: torch.Tensor | None = None

    def sit(self, setting: Setting, cache: TightCache, timed: bool) -> RecallResult:
        model, haystack = self._model, self._haystack
        forced = [self._forced(fact) for fact in haystack.facts]
        predicted = [predictions(model, cache, *parts) for parts in forced]
        recalled = [all(chosen(x, rest)) for x, (_, rest, _) in zip(predicted, forced, strict=True)]
        if self._standard is None:
            self._standard = torch.cat(predicted)
        request = self._asking(_QUOTE_REQUEST)
        cue, quote = haystack.quote[:_QUOTE_CUE], haystack.quote[_QUOTE_CUE:]
        answered = [self._answers(cache, fact) for fact in haystack.facts[: self._free_answers]]
        return RecallResult(
            setting,
            facts=Score.of(recalled),
            quoted_tokens=Score.of(chosen(predictions(model, cache, request, quote, cue), quote)),
            free_answers=Score.of(answered),
            answers_kl=divergence(self._standard, torch.cat(predicted)).mean().item(),
            bytes=own_bytes(cache),
            float16_bytes=float16_bytes(model, cache.get_seq_length()),
            held=held_positions(cache),
            tokens_per_second=decoding_speed(model, cache, request) if timed else 0,
        )

    def _asking(self, question: str) -> list[int]:
        return self._chat.prompt(self.opening, question)[len(self.opening.settled) :]

    def _forced(self, fact: Fact) -> tuple[list[int], list[int], list[int]]:
        """Small models mix facts up, so the answer is forced through its first digit or word."""
        answer, start = self._chat.plain(fact.answer), self._chat.plain(fact.answer_start)
        # A tokenizer that groups digits joins the first to the next: that whole token is forced.
        forced = min(len(start), len(answer) - 1)
        return self._asking(fact.question), answer[forced:], answer[:forced]

    def _answers(self, cache: TightCache, fact: Fact) -> bool:
        prompt = self._asking(fact.question)
        answer = greedy_answer(self._model, self._tokenizer, cache, prompt, _FREE_ANSWER_TOKENS)
        return fact.secret in self._tokenizer.decode(answer)
