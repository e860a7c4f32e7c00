"""What a store costs a prompt that it lacks, and what a hit costs in KL.

It measures the figures of docs/performance.md and docs/quality.md. For the KL, give it a model in
float16, whose own rounding is small.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from tightkv._measure.llama.caches import F16_UNFUSED, tight
from tightkv._measure.llama.process import Process, default_threads, started
from tightkv._measure.llama.quality import log_softmax
from tightkv._measure.llama.session import BATCH, Session
from tightkv._measure.timing import Stopwatch

QUESTION_TOKENS = 20
ANSWER_TOKENS = 100
DECODING_TURNS, TOKENS_PER_TURN = 48, 16


def text_of(process: Process, arguments: argparse.Namespace, count: int) -> list[int]:
    return process.call(Session.encode, arguments.text.read_text()[: 10 * count])[:count]


def time_misses(arguments: argparse.Namespace, store: Path) -> None:
    kinds = [tight(arguments.format), tight(arguments.format, store)]
    with started(arguments.model, kinds, default_threads()) as processes:
        text = text_of(processes[0], arguments, arguments.tokens)
        reading, decoding = [Stopwatch(), Stopwatch()], [Stopwatch(), Stopwatch()]
        for process in processes:
            process.call(Session.open, len(text) + DECODING_TURNS * TOKENS_PER_TURN)
            process.call(Session.read_noise, 8)
            process.call(Session.clear)
        # Each goes first in turn, since the store writes on while the other is timed.
        for turn, start in enumerate(range(0, len(text), BATCH)):
            for side in turn % 2, 1 - turn % 2:
                with reading[side]:
                    processes[side].call(Session.read, text[start : start + BATCH])
        for turn in range(DECODING_TURNS):
            for side in turn % 2, 1 - turn % 2:
                with decoding[side]:
                    processes[side].call(Session.generate, TOKENS_PER_TURN)
    for name, (without, with_store) in ("Reading", reading), ("Decoding", decoding):
        print(f"{name} takes {with_store.seconds / without.seconds:.3f}x as long with a store.")


def measure_hits(arguments: argparse.Namespace, store: Path) -> None:
    """A prompt grows, and is asked two questions at each length, or one in its middle."""
    kinds = [F16_UNFUSED, tight(arguments.format), tight(arguments.format, store)]
    step, sequel = arguments.tokens // arguments.cases, QUESTION_TOKENS + ANSWER_TOKENS
    ends = range(step, arguments.tokens + 1, step)
    places = {"near a stored prompt's end": 0, "in its middle": step // 2}
    losses: dict[str, list[list[float]]] = {place: [] for place in places}
    with started(arguments.model, kinds, default_threads()) as (stock, miss, hit):
        text = text_of(stock, arguments, arguments.tokens + sequel)
        for process in stock, miss, hit:
            process.call(Session.open, len(text))
        for end in ends:
            hit.call(Session.clear)
            hit.call(Session.read_prompt, text[:end] + text[:QUESTION_TOKENS])
            hit.call(Session.generate, 1)
        done = 0
        for shared, place in sorted(
            (end - back, name) for end in ends for name, back in places.items()
        ):
            # The hit's question parts from all that is stored at its first token.
            question = [text[0] + 1, *text[shared : shared + QUESTION_TOKENS - 1]]
            answer = text[shared + QUESTION_TOKENS - 1 : shared + sequel - 1]
            hit.call(Session.clear)
            hit.call(Session.read_prompt, text[:shared] + question)
            found = [log_softmax(hit.call(Session.logits, answer))]
            for process in miss, stock:
                # Going back before the exact tokens leaves none of them rounded by the answer.
                start = max(done - BATCH // 2, 0)
                process.call(Session.remove, start, -1)
                process.call(Session.read_prompt, text[start:shared] + question)
                found.append(log_softmax(process.call(Session.logits, answer)))
            done, expected = shared, found.pop()
            losses[place].append(
                [(np.exp(expected) * (expected - one)).sum(-1).mean() for one in found]
            )
        print(*hit.check_cache()[-1:])
    for place, pairs in losses.items():
        of_hit, of_miss = np.mean(pairs, axis=0)
        print(
            f"A hit that ends {place}: {of_hit:.6f} against {of_miss:.6f} ({of_hit / of_miss:.2f}x)"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["time", "kl"])
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--format", default="int4")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--cases", type=int, default=6, help="of each kind of hit")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as store:
        (time_misses if arguments.measure == "time" else measure_hits)(arguments, Path(store))


if __name__ == "__main__":
    main()
