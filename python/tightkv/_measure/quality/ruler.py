"""The synthetic tasks of RULER (Hsieh et al., 2024), with prompts of our own."""

import math
import random
import re
import string
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial

from wonderwords import RandomWord

from tightkv._measure.quality.questions import Question, Task
from tightkv.transformers._documents.chat import ChatFormat

_NOISE = "Rain falls. Rivers run. Leaves turn. Bells ring. Night comes."
_DEPTHS = 40
_EXAMPLE_NOISE_LINES = 25  # About 500 tokens.
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+")


@dataclass(frozen=True)
class RulerMethod:
    tokens: int = 4000  # Of a prompt with its answer.
    samples: int = 5  # Of each task.
    seed: int = 0


@dataclass(frozen=True)
class _Sample:
    context: str
    question: str
    answer_start: str
    expected: list[str]


@dataclass(frozen=True)
class _Source:
    """What a sample is made from. More `filler` makes a longer one."""

    rng: random.Random
    filler: int
    tokens: int
    essay: Sequence[str]  # Words.


@cache
def _words(*categories: str) -> list[str]:
    return sorted(RandomWord().filter(include_categories=list(categories), regex="[a-z]+"))


def _invent(kind: str, rng: random.Random) -> str:
    if kind == "word":
        return f"{rng.choice(_words('adjectives'))}-{rng.choice(_words('nouns'))}"
    if kind == "number":
        return str(rng.randrange(10**6, 10**7))
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


def _scattered(lines: list[str], among: list[str], rng: random.Random) -> list[str]:
    """`lines` stay in order."""
    places = sorted(rng.randint(0, len(among)) for _ in lines)
    for place, line in reversed(list(zip(places, lines, strict=True))):
        among.insert(place, line)
    return among


def _needles(
    source: _Source,
    filler: str,
    key: str = "word",
    value: str = "number",
    counts: tuple[int, int, int] = (1, 1, 1),
) -> _Sample:
    """`counts` are the keys, the values of each, and the keys asked for."""
    rng, (keys, values, asked) = source.rng, counts

    def needle(name: str, secret: str) -> str:
        return f"One of the secret {value}s for {name} is {secret}."

    hidden = {_invent(key, rng): [_invent(value, rng) for _ in range(values)] for _ in range(keys)}
    wanted = rng.sample(list(hidden), min(asked, len(hidden)))
    needles = [needle(name, secret) for name, secrets in hidden.items() for secret in secrets]
    rng.shuffle(needles)
    if filler == "essay":
        start = rng.randrange(len(source.essay))
        words = (source.essay[(start + i) % len(source.essay)] for i in range(source.filler))
        sentences = _SENTENCE_END.split(" ".join(words))
        depths = sorted(rng.sample(range(_DEPTHS), len(needles)), reverse=True)
        places = [len(sentences) * depth // (_DEPTHS - 1) for depth in depths]
        for place, line in zip(places, needles, strict=True):
            sentences.insert(place, line)
        text = " ".join(sentences)
    else:
        decoys = (needle(_invent(key, rng), _invent(value, rng)) for _ in range(source.filler))
        lines = [_NOISE] * source.filler if filler == "noise" else list(decoys)
        text = "\n".join(_scattered(needles, lines, rng))
    names = " and ".join(wanted)
    several = values * asked > 1
    subject = f"secret {value}{'s' if several else ''} for {names}"
    return _Sample(
        f"Secret {value}s are hidden in this text, and you will be asked for them.\n{text}",
        f"What are all the {subject}?" if several else f"What is the {subject}?",
        f"The {subject} {'are' if several else 'is'}",
        [secret for name in wanted for secret in hidden[name]],
    )


def _letters(alphabet: str, length: int, count: int, rng: random.Random) -> list[str]:
    names: dict[str, None] = {}
    while len(names) < count:
        names["".join(rng.choices(alphabet, k=length))] = None
    return list(names)


def _chain(rng: random.Random, letters: int, noise: int) -> _Sample:
    names, number = _letters(string.ascii_uppercase, letters, 5, rng), rng.randrange(10**4, 10**5)
    sources = [str(number), *(f"VAR {name}" for name in names[:-1])]
    lines = [f"VAR {name} = {origin}" for name, origin in zip(names, sources, strict=True)]
    text = "\n".join(_scattered(lines, [_NOISE] * noise, rng))
    return _Sample(
        f"Follow the assignments of variables in this text.\n{text}",
        f"Which variables end up with the value {number}?",
        f"By the assignments, the 5 variables with the value {number} are:",
        names,
    )


def _after_example(example: _Sample, sample: _Sample, separator: str) -> _Sample:
    solved = f"{example.question}\n{example.answer_start} {separator.join(example.expected)}"
    context = f"{example.context}\n{solved}\n\n{sample.context}"
    return _Sample(context, sample.question, sample.answer_start, sample.expected)


def _variables(source: _Source) -> _Sample:
    example = _chain(source.rng, 3, _EXAMPLE_NOISE_LINES)
    return _after_example(example, _chain(source.rng, 5, source.filler), " ")


def _word_list(rng: random.Random, others: int, often: int, seldom: int) -> _Sample:
    vocabulary = _words("adjectives", "nouns", "verbs")
    words = rng.sample(vocabulary, min(10 + others, len(vocabulary)))
    listed = words[:10] * often + words[10:] * seldom
    rng.shuffle(listed)
    text = " ".join(f"{number}. {word}" for number, word in enumerate(listed, 1))
    return _Sample(
        f"Some words in this numbered list come up far more often than the rest.\n{text}",
        "Which 10 words come up most often in the last list?",
        "The 10 words that come up most often are:",
        words[:10],
    )


def _common_words(source: _Source) -> _Sample:
    long = source.tokens >= 4096
    example = _word_list(source.rng, *((30, 10, 3) if long else (10, 3, 1)))
    sample = _word_list(source.rng, source.filler, *((30, 3) if long else (6, 1)))
    return _after_example(example, sample, ", ")


def _frequent_words(source: _Source) -> _Sample:
    ranked = _letters(string.ascii_lowercase, 6, max(source.tokens // 50, 4), source.rng)
    ranked[0] = "..."
    first = source.filler / (math.pi**2 / 6)
    listed = [word for rank, word in enumerate(ranked, 1) for _ in range(int(first / rank**2))]
    source.rng.shuffle(listed)
    return _Sample(
        f"Count how often each made-up word comes up in this text.\n{' '.join(listed)}",
        "Leaving out the dots, which three words come up most often?",
        "The three words that come up most often are:",
        ranked[1:4],
    )


# Each with the tokens that its answer may take.
_TASKS: dict[str, tuple[Callable[[_Source], _Sample], int]] = {
    "single 1": (partial(_needles, filler="noise"), 128),
    "single 2": (partial(_needles, filler="essay"), 128),
    "single 3": (partial(_needles, filler="essay", value="UUID"), 128),
    "multikey 1": (partial(_needles, filler="essay", counts=(4, 1, 1)), 128),
    "multikey 2": (partial(_needles, filler="needles"), 128),
    "multikey 3": (partial(_needles, filler="needles", key="UUID", value="UUID"), 128),
    "multivalue": (partial(_needles, filler="essay", counts=(1, 4, 1)), 128),
    "multiquery": (partial(_needles, filler="essay", counts=(4, 1, 4)), 128),
    "variables": (_variables, 30),
    "common words": (_common_words, 120),
    "frequent words": (_frequent_words, 50),
}


def ruler_tasks(chat: ChatFormat, essay: str, method: RulerMethod) -> list[Task]:
    """A short essay is repeated."""
    words = essay.split()
    return [_task(chat, name, i, words, method) for i in range(method.samples) for name in _TASKS]


def _task(chat: ChatFormat, name: str, index: int, essay: list[str], method: RulerMethod) -> Task:
    """With the most filler that fits."""
    make, answer_tokens = _TASKS[name]

    def sample(filler: int) -> _Sample:
        rng = random.Random(f"{method.seed}/{name}/{index}")
        return make(_Source(rng, filler, method.tokens, essay))

    def fits(filler: int) -> bool:
        made = sample(filler)
        prompt = chat.prompt(chat.opening(made.context), made.question)
        return len(prompt) + len(chat.plain(made.answer_start)) + answer_tokens <= method.tokens

    if not fits(1):
        raise ValueError(
            f"RULER's {name} task does not fit in {method.tokens:,} tokens; raise --ruler-tokens"
        )
    fitting, too_much = 1, 2
    while too_much < 2 * method.tokens and fits(too_much):
        fitting, too_much = too_much, 2 * too_much
    while too_much - fitting > 1 + fitting // 200:
        middle = (fitting + too_much) // 2
        fitting, too_much = (middle, too_much) if fits(middle) else (fitting, middle)
    made, source = sample(fitting), f"RULER's {name} task"
    question = Question(
        made.question, made.expected, True, answer_tokens, source, made.answer_start
    )
    return Task(name, made.context, [question])
