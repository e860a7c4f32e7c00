"""Whether a model still finds facts in a context that was compressed before any question."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tightkv._measure.quality.facts import Fact, hide_facts, invent_facts
from tightkv._measure.quality.setting import Setting, float16_bytes
from tightkv._measure.quality.thinning import Positions, Thinner, held_positions
from tightkv.transformers import Context, TightCache
from tightkv.transformers._chat import ChatFormat
from tightkv.transformers._keyword import passing
from tightkv.transformers._model import position_limit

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
    bytes: int  # The mean over contexts, like the next.
    float16_bytes: int
    held: Positions  # In the first context.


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
        for setting, context in _compressed(model, tokenizer, haystack.text, settings):
            result = _examine(model, chat, context, haystack, setting, free_answers)
            results[setting.label].append(result)
            on_step()
    return [combine(parts) for parts in results.values()]


def combine(parts: Sequence[RecallResult]) -> RecallResult:
    """One setting's result over several contexts."""
    return RecallResult(
        parts[0].setting,
        facts=sum((part.facts for part in parts), Score()),
        quoted_tokens=sum((part.quoted_tokens for part in parts), Score()),
        free_answers=sum((part.free_answers for part in parts), Score()),
        bytes=sum(part.bytes for part in parts) // len(parts),
        float16_bytes=sum(part.float16_bytes for part in parts) // len(parts),
        held=parts[0].held,
    )


def _random_run(tokens: list[int], length: int, rng: random.Random) -> list[int]:
    start = rng.randrange(len(tokens) - length + 1)
    return tokens[start : start + length]


def _compressed(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    text: str,
    settings: Sequence[Setting],
) -> Iterator[tuple[Setting, Context]]:
    """Settings that differ only in the fraction kept share a context, thinned in turn."""
    ordered = sorted(settings, key=lambda setting: (setting.family, -setting.keep))
    for _, members in itertools.groupby(ordered, key=lambda setting: setting.family):
        family = list(members)
        context = Context(model, tokenizer, text, **family[0].cache_keywords())
        thinner = None
        for setting in family:
            if setting.keep < 1:
                thinner = thinner or Thinner(
                    model, ChatFormat(tokenizer), context.cache, setting.policy
                )
                thinner.keep(setting.keep)
            yield setting, context


def _examine(
    model: PreTrainedModel,
    chat: ChatFormat,
    context: Context,
    haystack: Haystack,
    setting: Setting,
    free_answers: int,
) -> RecallResult:
    cache = context.cache
    recalled = [_recalls(model, chat, cache, fact) for fact in haystack.facts]
    cue = chat.question(_QUOTE_REQUEST) + haystack.quote[:_QUOTE_CUE]
    quoted = _predicted(model, cache, cue, haystack.quote[_QUOTE_CUE:])
    answered = [
        fact.secret in context.ask(fact.question, max_new_tokens=_FREE_ANSWER_TOKENS)
        for fact in haystack.facts[:free_answers]
    ]
    return RecallResult(
        setting,
        facts=Score.of(recalled),
        quoted_tokens=Score.of(quoted),
        free_answers=Score.of(answered),
        bytes=context.stats().bytes,
        float16_bytes=float16_bytes(model, cache.get_seq_length()),
        held=held_positions(cache),
    )


def _recalls(model: PreTrainedModel, chat: ChatFormat, cache: TightCache, fact: Fact) -> bool:
    """Small models mix facts up, so the answer is forced through its first digit or word."""
    answer, start = chat.plain(fact.answer), chat.plain(fact.answer_start)
    # A tokenizer that groups digits joins the first to the next ones: that whole token is forced.
    forced = min(len(start), len(answer) - 1)
    prompt = chat.question(fact.question) + answer[:forced]
    return all(_predicted(model, cache, prompt, answer[forced:]))


def _predicted(
    model: PreTrainedModel, cache: TightCache, prompt: list[int], continuation: list[int]
) -> list[bool]:
    """For each token of the continuation, whether greedy decoding would choose it."""
    ids = torch.tensor([prompt + continuation[:-1]])
    logits = model(ids, logits_to_keep=len(continuation), **passing(cache.fork())).logits
    marks: list[bool] = (logits[0].argmax(dim=-1) == torch.tensor(continuation)).tolist()
    return marks
