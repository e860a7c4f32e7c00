"""Contexts that share a store, each beside a stock one that gets the same calls."""

import re

import numpy as np

from llama_cpp_plugin.twins import EXACT, LEAVING, SERVING, divergence
from llama_process import Context, Worker
from tiny_gguf import words

REUSED = re.compile(r"tightkv: reused ([\d,]+) tokens")
CHECKED = 4  # Tokens of a hit that are computed all the same.
BATCH = 96  # The workers' default.


def reused_in(lines):
    return sum(int(match[1].replace(",", "")) for match in filter(None, map(REUSED.match, lines)))


def news_in(lines):
    return [line for line in lines if not any(p.match(line) for p in (SERVING, LEAVING, REUSED))]


def prompt(count, seed=0):
    return words(np.random.default_rng(seed), count)


def entries_in(folder):
    return sorted(folder.glob("*.tkv"))


def bytes_in(folder):
    return sum(path.stat().st_size for path in entries_in(folder))


def worker_with(store):
    return Worker(plugin=True, environment={"TIGHTKV_STORE": str(store)})


def end(worker):
    """Lets the process exit by itself."""
    worker.child.stdin.close()
    assert worker.child.wait() == 0, worker.obituary()


class Reader:
    """Other methods are `llama_worker.Context`'s, and go to both contexts."""

    def __init__(self, stock_worker, own_worker, path, tolerance=EXACT, **options):
        self.stock = Context(stock_worker, path, **options)
        self.ours = Context(own_worker, path, **options)
        self.tolerance, self.divergences = tolerance, []

    def __getattr__(self, method):
        if method.startswith("_"):
            raise AttributeError(method)
        return lambda *arguments: [getattr(c, method)(*arguments) for c in (self.stock, self.ours)]

    @property
    def news(self):
        return news_in(self.ours.lines)

    def batch(self, entries, outputs):
        """Compares the outputs, and returns how many tokens came from the store."""
        before = reused_in(self.ours.lines)
        expected, found = self.logits(entries, outputs)
        if len(expected):
            losses = divergence(expected, found)
            assert losses.max() <= self.tolerance, (losses, self.ours.lines)
            self.divergences.extend(losses)
        return reused_in(self.ours.lines) - before

    def read(self, tokens, seq=0):
        return self.batch([(token, [seq]) for token in tokens], [len(tokens) - 1])

    def restore_each(self, states, seq):
        """Takes what `save` returned."""
        for context, state in zip((self.stock, self.ours), states, strict=True):
            context.restore(state, seq)

    def generate(self, tokens, seq=0):
        for token in tokens:
            self.read([token], seq)

    def probe(self, seq=0):
        """Enough outputs to notice any one cached token that is wrong."""
        self.batch([(token, [seq]) for token in prompt(24, seed=99)], None)
