"""Answers from a working set, against int4 that reads everything, in the cases that strain it.

Facts, two lists of ten, a chain and a passage to copy are hidden in a real text. Each length's
context goes on from the one before, and is kept in --contexts, since reading it takes longest.
"""

import argparse
import random
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import pairwise
from math import nan
from pathlib import Path
from statistics import fmean

import torch
from transformers import PreTrainedModel

from tightkv._cli._model import load_model
from tightkv._measure.output import markdown, table
from tightkv._measure.quality.answering import chosen
from tightkv._measure.quality.facts import Fact, invent_facts
from tightkv._measure.quality.kl import divergence
from tightkv._measure.quality.stepping import stepping
from tightkv.transformers import TightCache
from tightkv.transformers._documents.chat import ChatFormat
from tightkv.transformers._keyword import passing
from tightkv.transformers._prefill import prefill

LISTED = 10
COPIED_TOKENS = 300
CUE_TOKENS = 24
ROWS = 20  # Questions that are answered together.
GROUPS = ("fleet", "convoy", "regatta")  # One for each length.
TOWNS = (
    "Lisbon Oslo Quito Hanoi Dakar Perth Turin Osaka Leeds Cusco Riga Lima Bern Doha Pune Graz "
    "Cork Lyon Porto Split Malmo Accra Tunis Busan Ghent Izmir Natal Bergen Tartu Mainz Vigo Fez "
    "Brno"
)


@dataclass(frozen=True)
class Case:
    kind: str
    question: str
    items: list[tuple[str, str]]  # The right answer: each item's lead, and the part that counts.


class Tally:
    """Items of one kind of case. Pairs are with everything read, and with the working set."""

    HEADINGS = ("Of", "All read", "Working set", "Lost", "KL", "Free: all read", "Working set")

    def __init__(self) -> None:
        self.marks: list[tuple[bool, bool]] = []
        self.kl: list[float] = []  # On the items that the model knows.
        self.written = [0, 0]

    def add(self, whole: bool, working: bool, kl: list[float]) -> None:
        self.marks.append((whole, working))
        self.kl += kl if whole else []

    def cells(self) -> list[str]:
        right = map(sum, zip(*self.marks, strict=True))
        counts = len(self.marks), *right, self.marks.count((True, False))
        written = self.written if any(self.written) else "--"
        return [*map(str, counts), f"{fmean(self.kl or [nan]):.4f}", *map(str, written)]


def invent_cases(facts: list[Fact], group: str, towns: list[str]) -> tuple[list[str], list[Case]]:
    """Sentences to hide, and the questions about them."""
    facts, ships = facts[:-LISTED], [fact.secret.title() for fact in facts[-LISTED:]]
    cases = [Case("Facts", f.question, [(f'The {f.topic} is "', f.secret)]) for f in facts]
    for named in facts[:LISTED], facts[LISTED : 2 * LISTED]:
        question = "Give these, one a line: " + "; ".join(f"the {f.topic}" for f in named) + "."
        items = [(f'".\nThe {f.topic} is "', f.secret) for f in named]
        cases.append(Case("Ten named facts", question, items))
    listed = [(f".\nOne ship of the {group} is called", f" {ship}") for ship in ships]
    cases.append(Case("A list of ten", f"List all ten ships of the {group}.", listed))
    hops = [(f".\nFrom {a} the {group} sails to", f" {b}") for a, b in pairwise(towns)]
    question = f"The {group} starts from {towns[0]}. Give its whole route, step by step."
    cases.append(Case("A chain of ten", question, hops))
    hidden = [lead[2:] + rest for lead, rest in listed + hops]
    return [fact.answer for fact in facts] + hidden, cases


def write_contexts(
    chat: ChatFormat, text: str, lengths: list[int], count: int, seed: int
) -> Iterator[tuple[str, list[Case]]]:
    """Each length has `count` facts of its own, which lie all over its context."""
    rng = random.Random(seed)
    facts = invent_facts(count * len(lengths), rng)
    ships = invent_facts(2 * LISTED * len(lengths), rng)[1::2]
    towns = TOWNS.split()
    rng.shuffle(towns)
    characters = 6 * lengths[-1]
    if len(text) < characters:
        raise SystemExit(f"the text has {len(text):,} characters, and {characters:,} are needed")
    part = (2 * text)[seed * characters % len(text) :][:characters]
    filler = [f"{line} ." for line in part.split(" . ")]
    ends = torch.tensor([len(chat.plain(f" {line}")) for line in filler]).cumsum(0).tolist()
    placed = list(zip(ends, filler, strict=True))
    cases, room = [], []
    for index, length in enumerate(lengths):
        own = facts[index * count :][:count] + ships[index * LISTED :][:LISTED]
        hidden, asked = invent_cases(own, GROUPS[index], towns[index * 11 :][:11])
        sets_inside = sum(min(1, length / other) for other in lengths)
        room.append(length - sets_inside * len(chat.plain(". ".join(hidden))))
        spots = {line: rng.uniform(0, room[-1]) for line in hidden}
        placed += [(spot, f"{line}.") for line, spot in spots.items()]
        (ships_asked,) = (case for case in asked if case.kind == "A list of ten")
        ships_asked.items.sort(key=lambda item: spots[item[0][2:] + item[1]])
        cases.append(asked)
    for end, asked in zip(room, cases, strict=True):
        context = " ".join(line for spot, line in sorted(placed) if spot <= end)
        tokens = chat.plain(context)
        for start in len(tokens) // 4, 2 * len(tokens) // 3:
            asked.append(copying(chat, tokens[start : start + CUE_TOKENS + COPIED_TOKENS]))
        yield context, asked


def decoded(chat: ChatFormat, tokens: list[int]) -> str:
    return str(chat._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


def copying(chat: ChatFormat, tokens: list[int]) -> Case:
    cue, rest = (decoded(chat, part) for part in (tokens[:CUE_TOKENS], tokens[CUE_TOKENS:]))
    words = [("", f" {word}") for word in rest.split()[1:]]
    lead = f"{cue}{rest[: rest.index(rest.split()[0]) + len(rest.split()[0])]}".strip()
    question = f'Copy the text word for word, from "{textwrap.shorten(lead, 80, placeholder="")}".'
    return Case("Words copied", question, [(lead, words[0][1]), *words[1:]])


def read_context(model: PreTrainedModel, tokens: list[int], path: Path, earlier: Path) -> None:
    if path.exists():
        return
    if earlier.exists():
        cache = TightCache.load(model, earlier, identity=path.parent.name)
        cache.crop(-64)  # The last word may now be other tokens.
    else:
        cache = TightCache(model, format="int4", policy="keydiff", identity=path.parent.name)
    prefill(model, cache, tokens[cache.get_seq_length() :])
    cache.save(path)


class Rows:
    """Forks of one context, which are each given other tokens."""

    def __init__(self, model: PreTrainedModel, cache: TightCache, count: int) -> None:
        self.model, self.cache = model, cache.fork()
        self.cache.batch_repeat_interleave(count)
        self.mask = torch.ones(count, cache.get_seq_length(), dtype=torch.long)

    def feed(self, rows: list[list[int]], cache: TightCache | None = None) -> torch.Tensor:
        """The last hidden states, with the padding first. Another `cache` is a fork of ours."""
        width = max(map(len, rows))
        ids = torch.tensor([[-1] * (width - len(row)) + row for row in rows])
        mask = torch.cat([self.mask, ids >= 0], dim=1)
        if cache is None:
            cache, self.mask = self.cache, mask
        positions = (mask.cumsum(1) - 1)[:, -width:]
        states: torch.Tensor = self.model.base_model(
            ids.clamp(min=0), attention_mask=mask, position_ids=positions, **passing(cache)
        ).last_hidden_state
        return states

    def predict(self, states: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.model.get_output_embeddings()(states)
        return (
            (logits / getattr(self.model.config, "logits_scaling", 1)).float().log_softmax(dim=-1)
        )


def tokens_of(chat: ChatFormat, case: Case) -> tuple[list[int], list[range]]:
    """The right answer, and where the parts that count lie in it."""
    tokens, parts = list[int](), []
    for lead, part in case.items:
        tokens += chat.plain(lead if tokens else lead.lstrip('".\n'))
        parts.append(range(len(tokens), len(tokens := tokens + chat.plain(part))))
    return tokens, parts


def follow(rows: Rows, chat: ChatFormat, cases: list[Case], tallies: dict[str, Tally]) -> None:
    """Feeds the right answers, and counts the items that greedy decoding would have written."""
    answers = [tokens_of(chat, case) for case in cases]
    fed = [tokens[:-1] for tokens, _ in answers]
    both = rows.feed(fed, rows.cache.fork()), rows.feed(fed, stepping(rows.cache))
    for row, (tokens, parts) in enumerate(answers):
        pair = [rows.predict(states[row, 1 - len(tokens) :]) for states in both]
        marks, kl = [chosen(each, tokens[1:]) for each in pair], divergence(*pair).tolist()
        counted = [(cases[row].kind, part) for part in parts]
        if len(parts) == 1:  # Small models mix facts up, and so are helped.
            counted.append(("Facts, given their first token", parts[0][1:]))
        for kind, part in counted:
            whole, working = (all(own[place - 1] for place in part) for own in marks)
            tallies[kind].add(whole, working, [kl[place - 1] for place in part])


def answer_freely(rows: Rows, last: torch.Tensor, chat: ChatFormat, cases: list[Case]) -> list[int]:
    """The items that a greedy answer has, given only its first lead."""
    answers = [tokens_of(chat, case) for case in cases]
    said = [tokens[: parts[0].start] for tokens, parts in answers]
    for token in range(max(len(tokens) for tokens, _ in answers) + 4):
        best = rows.predict(last).argmax(-1).tolist()
        for own, choice in zip(said, best, strict=True):
            own += [choice] * (len(own) == token)
        last = rows.feed([[own[token]] for own in said])[:, -1]
    texts = [decoded(chat, own) for own in said]
    return [count_found(case, text) for case, text in zip(cases, texts, strict=True)]


def count_found(case: Case, text: str) -> int:
    if case.kind != "Words copied":
        return sum(part.strip() in text for _, part in case.items)
    words, right = text.removeprefix(case.items[0][0]).split(), [w.strip() for _, w in case.items]
    return sum(run.size for run in SequenceMatcher(None, words, right, False).get_matching_blocks())


@torch.no_grad()
def measure(
    model: PreTrainedModel,
    chat: ChatFormat,
    context: str,
    cases: list[Case],
    caches: list[TightCache],
    tallies: dict[str, Tally],
    free: bool,
) -> None:
    """`caches` read everything, and a working set."""
    opening = chat.opening(context)
    for kind in dict.fromkeys(case.kind for case in cases):
        own = [case for case in cases if case.kind == kind]
        for some in (own[first : first + ROWS] for first in range(0, len(own), ROWS)):
            asked = [chat.prompt(opening, case.question)[len(opening.settled) :] for case in some]
            # A fact that is right when fed is right when written.
            writes = free and len(some[0].items) > 1
            for index in (0, 1) if writes else (1,):
                rows = Rows(model, caches[index], len(some))
                last = rows.feed(asked)[:, -1]
                if index == 1:
                    follow(rows, chat, some, tallies)
                if writes:
                    tallies[kind].written[index] += sum(answer_freely(rows, last, chat, some))


def kept_contexts(
    model: PreTrainedModel, chat: ChatFormat, arguments: argparse.Namespace, seed: int
) -> Iterator[tuple[int, str, list[Case], Path]]:
    folder = arguments.contexts / Path(arguments.model).name
    folder.mkdir(parents=True, exist_ok=True)
    lengths, text = arguments.tokens, arguments.text.read_text(encoding="utf-8")
    name = "-".join(map(str, [*lengths, arguments.facts, seed]))
    contexts = write_contexts(chat, text, lengths, arguments.facts, seed)
    for index, (context, cases) in enumerate(contexts):
        path, earlier = (folder / f"{name}.{number}.safetensors" for number in (index, index - 1))
        read_context(model, chat.opening(context).settled, path, earlier)
        yield lengths[index], context, cases, path


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("text", type=Path)
    add("--model", default="ibm-granite/granite-4.0-350m")
    add("--tokens", type=int, nargs="+", default=[16000, 32000], help="one or two lengths")
    add("--facts", type=int, default=20, help="for each length and seed; 20 or more")
    add("--seeds", type=int, default=5, help="each starts elsewhere in the text")
    add("--working-set", type=float, default=0.1)
    add("--contexts", type=Path, default=Path("build/contexts"))
    add("--free", action="store_true", help="also let the model write whole answers")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    model, tokenizer = load_model(arguments.model, "auto")
    chat = ChatFormat(tokenizer)
    tallies: dict[int, dict[str, Tally]] = defaultdict(lambda: defaultdict(Tally))
    for seed in range(arguments.seeds):
        for length, context, cases, path in kept_contexts(model, chat, arguments, seed):
            caches = [
                TightCache.load(model, path, identity=path.parent.name, working_set=share)
                for share in (None, arguments.working_set)
            ]
            measure(model, chat, context, cases, caches, tallies[length], arguments.free)
            if seed == arguments.seeds - 1:
                lines = [[kind, *tally.cells()] for kind, tally in tallies[length].items()]
                print(markdown(table([f"{length:,} tokens", *Tally.HEADINGS], lines)), flush=True)


if __name__ == "__main__":
    main()
