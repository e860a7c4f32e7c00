"""Random use of a few texts that start alike, so that much of it can come from the store."""

import os

import numpy as np
import pytest

from llama_cpp_plugin.stored import prompt, reused_in

SLOTS, LONGEST = 3, 700
TEXTS = [prompt(LONGEST)[:cut] + prompt(LONGEST - cut, seed=cut) for cut in (LONGEST, 30, 200, 210)]
SEEDS = range(int(os.environ.get("TIGHTKV_STORE_SEEDS", 1)))


class Slots:
    def __init__(self, pair, rng, *, edits):
        self.pair, self.rng, self.edits = pair, rng, edits
        self.texts = dict.fromkeys(range(SLOTS), TEXTS[0])

    def slot(self):
        return int(self.rng.integers(SLOTS))

    def end(self, seq):
        return self.pair.stock.end(seq)

    def start_anew(self, seq=None):
        seq = self.slot() if seq is None else seq
        self.pair.remove(seq)
        self.texts[seq] = TEXTS[self.rng.integers(len(TEXTS))]

    def read(self):
        entries, outputs = [], []
        for seq in self.rng.permutation(SLOTS)[: self.rng.choice([1, 1, 2, 3])].tolist():
            if self.end(seq) >= LONGEST:
                self.start_anew(seq)
            count = self.rng.choice([1, 3, 96, 192, self.rng.integers(1, 300)])
            entries += [(token, [seq]) for token in self.texts[seq][self.end(seq) :][:count]]
            outputs += [len(entries) - 1] * int(self.rng.random() < 0.7)
        self.pair.batch(entries, outputs)

    def go_back(self):
        seq = self.slot()
        self.pair.remove(seq, max(self.end(seq) - int(self.rng.integers(120)), 0))
        self.texts[seq] = TEXTS[self.rng.integers(len(TEXTS))]

    def cut_a_hole(self):
        if self.end(seq := self.slot()) > 60:
            self.pair.remove(seq, self.end(seq) - 50, self.end(seq) - 40)

    def copy(self):
        source, target = self.rng.permutation(SLOTS)[:2].tolist()
        self.pair.remove(target)
        if self.rng.random() < 0.5:
            self.pair.copy(source, target)
            self.pair.batch([(TEXTS[0][min(self.end(target), LONGEST - 1)], [target])], [0])
        elif self.end(source):
            self.pair.restore_each(self.pair.save(source), target)

    def step(self):
        steps = [self.read] * 6 + [self.start_anew, self.start_anew, self.copy]
        steps += [self.go_back, self.cut_a_hole] if self.edits else []
        steps[self.rng.integers(len(steps))]()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("llama", {"FORMAT": "int8", "RECENT": 16, "tolerance": 5e-3}),
        ("llama", {"flash": "off"}),
        ("gemma2", {"swa_full": False}),
        ("gemma4", {}),
        ("mpt", {}),
        ("qwen35", {}),
        ("mamba", {}),
    ],
    ids=str,
)
def test_every_output_is_stocks(reader, name, options, unified, seed):
    if unified and "swa_full" in options:
        pytest.skip("llama.cpp itself runs out of cells")
    rng, reused = np.random.default_rng(seed), 0
    for batch in 96, 64, 96:
        pair = reader(name, n_seq_max=SLOTS, kv_unified=unified, n_ubatch=batch, **options)
        slots = Slots(pair, rng, edits=name not in ("qwen35", "mamba"))
        for _ in range(30):
            slots.step()
        for seq in range(SLOTS):
            pair.probe(seq)
        reused += reused_in(pair.ours.lines)
        assert all("only whole batches" in line for line in pair.news)
    assert reused
