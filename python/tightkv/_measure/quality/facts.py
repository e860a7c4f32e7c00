"""Makes up facts that no model could know, and hides them in a text."""

import itertools
import random
import re
from dataclasses import dataclass

_COLOURS = (
    "amber black blue bronze brown copper crimson golden green grey orange pink purple red "
    "silver white"
)
_PLACES = (
    "archive attic bakery bridge cabin cellar chapel garage garden harbour kitchen library "
    "lighthouse museum tower vault"
)
_WORDS = (
    "anchor apple basket blanket bottle button candle carpet castle cherry cloud compass dragon "
    "eagle engine feather forest guitar hammer honey island jacket ladder lemon magnet marble "
    "meadow mirror monkey needle ocean pencil pepper piano pillow planet pocket rabbit river "
    "rocket saddle shadow spider thunder tiger tomato tunnel turtle violin wagon walnut whistle "
    "window winter wizard zebra"
)
_SUBJECTS = [" ".join(pair) for pair in itertools.product(_COLOURS.split(), _PLACES.split())]

_SENTENCE_START = re.compile(r"(?<=[.!?])\s+(?=\S)")
_WORD_START = re.compile(r"\s+(?=\S)")


@dataclass(frozen=True)
class Fact:
    topic: str  # "pass code for the amber vault"
    secret: str
    hint: str  # The secret's first digit or word.

    @property
    def question(self) -> str:
        return f"What is the {self.topic}?"

    @property
    def answer(self) -> str:
        return f"The {self.topic} is {self.secret}"

    @property
    def answer_start(self) -> str:
        return f"The {self.topic} is {self.hint}"


def invent_facts(count: int, rng: random.Random) -> list[Fact]:
    """Six-digit pass codes and three-word phrases in turn, each for a different place."""
    if count > len(_SUBJECTS):
        raise ValueError(
            f"{count} facts were asked for in a context, expected at most {len(_SUBJECTS)}; "
            "use more contexts"
        )
    facts = []
    for index, subject in enumerate(rng.sample(_SUBJECTS, count)):
        if index % 2 == 0:
            code = str(rng.randrange(100_000, 1_000_000))
            facts.append(Fact(f"pass code for the {subject}", code, code[0]))
        else:
            words = rng.sample(_WORDS.split(), 3)
            facts.append(Fact(f"secret phrase for the {subject}", " ".join(words), words[0]))
    return facts


def hide_facts(text: str, facts: list[Fact], rng: random.Random) -> str:
    """Puts each fact before a random sentence, or a random word if sentences are too few."""
    starts = [match.end() for match in _SENTENCE_START.finditer(text)]
    if len(starts) < len(facts):
        starts = [match.end() for match in _WORD_START.finditer(text)]
    if len(starts) < len(facts):
        raise ValueError(
            f"a context has {len(starts)} places for {len(facts)} facts; "
            "lower --facts or raise --recall-tokens"
        )
    places = rng.sample(starts, len(facts))
    for start, fact in sorted(zip(places, facts, strict=True), key=lambda pair: -pair[0]):
        text = f"{text[:start]}{fact.answer}. {text[start:]}"
    return text
