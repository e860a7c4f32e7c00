"""A seeded mix of everything that can be done to a cache."""

import numpy as np
import pytest

SEQUENCES = range(4)
LONGEST = 400


class Mixer:
    def __init__(self, pair):
        self.pair = pair
        self.saved = []
        self.whole = pair.save()

    def below(self, limit):
        return int(self.pair.rng.integers(max(limit, 1)))

    def other(self, seq):
        return (seq + 1 + self.below(len(SEQUENCES) - 1)) % len(SEQUENCES)

    def span(self, seq):
        start = self.below(self.pair.end(seq))
        return start, start + self.below(self.pair.end(seq) - start)

    def prompt(self, seq):
        self.pair.interleave({seq: 1 + self.below(200), self.other(seq): self.below(40)})

    def draft(self, seq):
        end = self.pair.end(seq)
        self.pair.feed(8, seq)
        self.pair.remove(seq, end + self.below(8))

    def cut(self, seq):
        self.pair.remove(seq, self.below(self.pair.end(seq)))

    def punch(self, seq):
        self.pair.remove(seq, *self.span(seq))

    def free(self, seq):
        self.pair.remove(seq)

    def copy(self, seq):
        self.pair.remove(seq)
        self.pair.copy(self.other(seq), seq)

    def shift(self, seq):
        self.pair.shift(seq, *self.span(seq))

    def save(self, seq):
        self.pair.generate(1, seq)
        self.saved.append(self.pair.save(seq))

    def restore(self, seq):
        if self.saved:
            self.pair.restore(self.saved[self.below(len(self.saved))], seq)

    def abort(self, seq):
        self.pair.abort(1 + self.below(60), self.below(35), seq)

    def image(self, seq):
        self.pair.set_causal(False)
        self.pair.feed(2 + self.below(60), seq)
        self.pair.set_causal(True)

    def keep(self, seq):
        self.pair.keep(seq)

    def clear(self, seq):
        self.pair.clear(seq % 2 == 0)

    def swap_whole(self, _):
        earlier, self.whole = self.whole, self.pair.save()
        self.pair.restore(earlier)

    def step(self):
        usual = [self.draft, self.cut, self.punch, self.copy, self.shift, self.save, self.restore]
        rare = [self.free, self.abort, self.image, self.keep, self.clear, self.swap_whole]
        choices = [self.prompt] * 12 + usual * 3 + rare
        operation, seq = choices[self.below(len(choices))], self.below(len(SEQUENCES))
        print(operation.__name__, seq)
        operation(seq)
        # llama.cpp puts off copies and shifts until the next batch, so one follows at once. Some
        # sequences sit it out, and meet several changes together.
        active = [each for each in SEQUENCES if self.below(2)] or [self.other(seq)]
        self.pair.interleave({each: 1 + self.below(2) * self.below(12) for each in active})
        for each in SEQUENCES:
            if self.pair.end(each) > LONGEST:
                self.pair.remove(each, LONGEST // 2)


@pytest.mark.parametrize(
    ("seed", "options"),
    [
        (0, {}),
        (1, {"RECENT": 0, "threads": 2}),
        (2, {"RECENT": 16, "FORMAT": "int8", "tolerance": 2e-3}),
    ],
    ids=["exact", "two_threads", "int8"],
)
def test_any_order_of_operations_matches_stock(twins, unified, seed, options):
    pair = twins(n_seq_max=len(SEQUENCES), kv_unified=unified, **options)
    pair.rng = np.random.default_rng([seed, unified])
    mixer = Mixer(pair)
    for _ in range(150):
        mixer.step()
    pair.probe(*SEQUENCES)
