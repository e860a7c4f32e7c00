"""Facts recalled and speed at each share of a long context that decoding reads."""

import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path

from tightkv._measure.llama.caches import tight
from tightkv._measure.llama.process import Process, started
from tightkv._measure.llama.session import Session
from tightkv._measure.quality.facts import Fact, hide_facts, invent_facts
from tightkv._measure.shares import TIMED_TOKENS, TOKENS, ShareResult
from tightkv._measure.timing import Contestant, race

_ROUNDS = 9
_ROOM = 128 + _ROUNDS * TIMED_TOKENS  # Tokens, for a question and all that is timed after it.


@dataclass(frozen=True)
class Findings:
    tokens: int  # Of the context.
    results: list[ShareResult]
    tokens_per_second_when_empty: float


@dataclass(frozen=True)
class _Question:
    tokens: list[int]  # After those that all have in common.
    lead: list[int]
    secret: str
    secret_tokens: int


@dataclass(frozen=True)
class WorkingSets:
    model: Path
    threads: int
    text: str
    tokens: int | None
    facts: int
    seed: int
    note: Callable[[str], None]

    def run(self, formats: Sequence[str], shares: Sequence[float]) -> Iterator[Findings]:
        """The context is read once for each format. `shares` starts with 1."""
        for format in formats:
            kinds = [replace(tight(format), working_set=share) for share in [*shares, 1]]
            with started(self.model, kinds, self.threads) as (*processes, empty):
                context, questions = self._write(empty)
                self._fill(processes, context)
                scores = [_recall(process, len(context), questions) for process in processes]
                empty.call(Session.open, _ROOM)
                *speeds, when_empty = _speeds(processes, empty)
                for line in (line for process in processes for line in process.check_cache()):
                    self.note(line)
            rows = zip(shares, scores, speeds, strict=True)
            yield Findings(len(context), [ShareResult(format, *row) for row in rows], when_empty)

    def _write(self, process: Process) -> tuple[list[int], list[_Question]]:
        longest = process.call(Session.trained_length) - _ROOM
        length = self.tokens or min(TOKENS, longest)
        words = process.call(Session.encode, self.text)
        if length > min(longest, len(words)):
            raise ValueError(
                f"the context is to have {length:,} tokens, but the text has {len(words):,} and "
                f"the model has room for {longest:,}; lower --recall-tokens, or give a longer text"
            )
        rng = random.Random(self.seed)
        facts = invent_facts(self.facts, rng)
        hidden = process.call(Session.prompt, "".join(f" {fact.answer}." for fact in facts), "")
        share = max(length - len(hidden), 0) / len(words)
        text = self.text[: int(share * len(self.text))]
        while (
            excess := len(process.call(Session.encode, text)) + len(hidden) - length
        ) > 0 and text:
            text = text[: -2 * excess]
        text = hide_facts(text, facts, rng)
        prompts = [process.call(Session.prompt, f"{text}\n\n{f.question}", "") for f in facts]
        alone = process.call(Session.prompt, text, "")
        columns = takewhile(lambda own: len(set(own)) == 1, zip(alone, *prompts, strict=False))
        context = [own[0] for own in columns]
        rests = (prompt[len(context) :] for prompt in prompts)
        return context, list(map(partial(_question, process), facts, rests))

    def _fill(self, processes: list[Process], context: list[int]) -> None:
        for process in processes:
            process.call(Session.open, len(context) + _ROOM)
        reader, *others = processes
        reader.call(Session.read_prompt, context)
        with tempfile.TemporaryDirectory() as folder:
            reader.call(Session.write_state, Path(folder, "state"))
            for process in others:
                process.call(Session.load_state, Path(folder, "state"))


def _question(process: Process, fact: Fact, tokens: list[int]) -> _Question:
    asked, led, whole = (
        process.call(Session.prompt, fact.question, answer)
        for answer in ("", fact.answer.removesuffix(f" {fact.secret}"), fact.answer)
    )
    return _Question(tokens, led[len(asked) :], fact.secret, len(whole) - len(led) + 1)


def _recall(process: Process, start: int, questions: list[_Question]) -> float:
    right = sum(
        each.secret
        in process.call(Session.reply, start, each.tokens, each.lead, each.secret_tokens)
        for each in questions
    )
    return right / len(questions)


def _speeds(processes: list[Process], empty: Process) -> list[float]:
    """Each goes on from its last answer."""

    def turn(process: Process, _: int) -> None:
        process.call(Session.generate, TIMED_TOKENS, afresh=process is empty)

    contestants = [Contestant("", partial(turn, process), 0) for process in [*processes, empty]]
    return [1e3 * TIMED_TOKENS / result.ms for result in race("", "", contestants, _ROUNDS)]
