"""The demos' task: a pass code, hidden in the middle of a long, dull text."""

import bisect
import random
from collections.abc import Callable

PASS_CODE = "71542"
QUESTION = "What is the pass code?"

_PARTS = (
    ["The baker", "A sailor", "The teacher", "An old farmer", "The mayor", "A young painter"],
    ["walked to", "wrote about", "talked about", "waited near", "looked for", "returned to"],
    ["the harbour", "the mill", "the market", "the orchard", "the station", "the stone bridge"],
    ["at dawn", "before lunch", "in the rain", "on Sunday", "after the fair", "late at night"],
)
_FEWEST_TOKENS_A_SENTENCE = 8


def make_prompt(encode: Callable[[str], list[int]], tokens: int) -> list[int]:
    """The longest that has at most so many tokens. `encode` makes a prompt of a user's message."""

    def with_sentences(count: int) -> list[int]:
        rng = random.Random(0)
        sentences = [" ".join(map(rng.choice, _PARTS)) + "." for _ in range(count)]
        sentences.insert(count // 2, f"The pass code is {PASS_CODE}. Remember it.")
        return encode(" ".join(sentences) + f"\n\n{QUESTION}")

    counts = range(tokens // _FEWEST_TOKENS_A_SENTENCE + 1)
    count = bisect.bisect(counts, tokens, key=lambda n: len(with_sentences(n))) - 1
    if count < 0:
        raise ValueError(
            f"the question alone takes {len(with_sentences(0))} tokens, and there is room for "
            f"{max(tokens, 0)}; raise --tokens, or use a model with a longer context"
        )
    return with_sentences(count)


def first_sentence(answer: str) -> str:
    """Of its first line, and safe to print."""
    line = answer.strip().partition("\n")[0]
    return "".join(c if c.isprintable() else " " for c in "".join(line.partition(".")[:2]))
