"""A stock context and one with the plugin, which get the same calls and must answer alike."""

import re

import numpy as np

from tiny_gguf import words

EXACT = 1e-5
SERVING = re.compile(r"tightkv: serving (\d+) layers? \((.+)\) of llama.cpp's cache in (.+)")
LEAVING = re.compile(r"tightkv: leaving (\d+) layers? \((.+?)\) to llama.cpp's own cache, because ")


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def divergence(expected, actual):
    """The KL divergence of each row of logits."""
    expected, actual = log_softmax(expected), log_softmax(actual)
    return (np.exp(expected) * (expected - actual)).sum(axis=-1)


def layers(pattern, lines):
    """The layers that the matching lines list, as in "0-3, 5"."""
    found = []
    for match in filter(None, map(pattern.match, lines)):
        spans = re.findall(r"(\d+)(?:-(\d+))?", match[2])
        listed = [n for first, last in spans for n in range(int(first), int(last or first) + 1)]
        assert len(listed) == int(match[1]), match[0]
        found += listed
    return sorted(found)


def assert_only_serves(lines):
    assert lines, "the plugin has not said that it serves the cache"
    assert all(map(SERVING.match, lines)), lines


class Twins:
    """Every batch is compared, token by token. Other methods are `llama_worker.Context`'s."""

    def __init__(self, stock, ours, *, tolerance=EXACT, may_leave=False):
        self.stock, self.ours = stock, ours
        self.tolerance, self.may_leave = tolerance, may_leave
        self.rng = np.random.default_rng(1)
        self.divergences = []

    def __getattr__(self, method):
        if method.startswith("_"):
            raise AttributeError(method)
        return lambda *arguments: [getattr(c, method)(*arguments) for c in (self.stock, self.ours)]

    def end(self, seq=0):
        return self.stock.end(seq)

    def entries(self, count, seqs=(0,)):
        return [(token, list(seqs)) for token in words(self.rng, count)]

    def compare(self, expected, actual):
        found = divergence(expected, actual)
        assert found.max() <= self.tolerance, (
            f"KL is {found.max():.2g} at token {found.argmax()} of {len(found)}, "
            f"after {len(self.divergences)} tokens that agreed"
        )
        self.divergences.extend(found)
        if not self.may_leave:
            assert_only_serves(self.ours.lines)

    def batch(self, entries, outputs=None):
        self.compare(*self.logits(entries, outputs))

    def feed(self, count, *seqs):
        """One batch, whose tokens belong to all of `seqs` at once."""
        self.batch(self.entries(count, seqs or (0,)))

    def interleave(self, counts):
        """One batch, with `counts[seq]` tokens of each sequence in a random order."""
        owners = self.rng.permutation([seq for seq, n in counts.items() for _ in range(n)])
        self.batch([entry for seq in owners.tolist() for entry in self.entries(1, [seq])])

    def generate(self, steps, *seqs):
        """Batches of one token for each sequence."""
        for _ in range(steps):
            self.interleave(dict.fromkeys(seqs or (0,), 1))

    def probe(self, *seqs):
        """Single tokens, and then enough at once to notice any one cached token that is wrong."""
        self.generate(2, *seqs)
        self.interleave(dict.fromkeys(seqs or (0,), 24))

    def shift(self, seq, start, stop):
        """Drops positions `start` to `stop - 1` and closes the gap, as a context shift does."""
        self.remove(seq, start, stop)
        self.move(seq, stop, -1, start - stop)

    def restore(self, states, seq=None):
        """Takes what `save` returned."""
        for context, state in zip((self.stock, self.ours), states, strict=True):
            context.restore(state, seq)

    def abort(self, count, checks, seq=0):
        """A batch that is aborted after `checks` nodes of its graph."""
        replies = self.decode_or_abort(self.entries(count, [seq]), checks)
        assert [status for status, _ in replies] == [2, 2], replies
