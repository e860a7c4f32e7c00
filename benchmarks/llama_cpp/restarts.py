"""The KL of a chat that a new process loads and saves at each turn, and of one that is never saved.

It measures the figures of docs/quality.md. Give it a model in float16, whose own rounding is small.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tightkv._measure.llama.caches import F16_UNFUSED, tight
from tightkv._measure.llama.process import Process, default_threads, started
from tightkv._measure.llama.quality import log_softmax
from tightkv._measure.llama.session import Session

ANSWER_TOKENS = 8  # Of each turn, which are read one by one.


def take_turn(process: Process, tokens: list[int]) -> NDArray[np.float64]:
    batches = [tokens[:-ANSWER_TOKENS], *([token] for token in tokens[-ANSWER_TOKENS:])]
    return log_softmax(np.concatenate([process.call(Session.logits, batch) for batch in batches]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--format", default="int4")
    parser.add_argument("--turns", type=int, default=100)
    parser.add_argument("--tokens", type=int, default=60, help="of each turn")
    arguments = parser.parse_args()
    kind, threads = tight(arguments.format), default_threads()
    length = arguments.turns * arguments.tokens
    losses = []
    with (
        started(arguments.model, [F16_UNFUSED, kind], threads) as (stock, never_saved),
        tempfile.TemporaryDirectory() as folder,
    ):
        state = Path(folder, "state")
        text = stock.call(Session.encode, arguments.text.read_text()[: 10 * length])
        for process in stock, never_saved:
            process.call(Session.open, length)
        for start in range(0, length, arguments.tokens):
            tokens = text[start : start + arguments.tokens]
            expected, found = take_turn(stock, tokens), [take_turn(never_saved, tokens)]
            with started(arguments.model, [kind], threads) as (restarted,):
                restarted.call(Session.open, length)
                if start:
                    restarted.call(Session.load_state, state)
                found.append(take_turn(restarted, tokens))
                restarted.call(Session.write_state, state)
                restarted.check_cache()
            losses.append([(np.exp(expected) * (expected - one)).sum(-1).mean() for one in found])
    print("Turns      Never saved  Saved at each turn")
    for turns in np.array_split(np.arange(arguments.turns), 4):
        never, saved = np.mean(np.array(losses)[turns], axis=0)
        span = f"{turns[0] + 1:>3} to {turns[-1] + 1:<4}"
        print(f"{span}{never:>11.6f}{saved:>12.6f} ({saved / never:.2f}x)")


if __name__ == "__main__":
    main()
