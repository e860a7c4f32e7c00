"""All that a TightCache holds at one moment, and what can be made of it without the model."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch

import tightkv
from tightkv.transformers._identity import Fingerprint
from tightkv.transformers._layers import RecurrentState
from tightkv.transformers._tokens import MEDIA, PADDING, Counts, Tokens, common_length


@dataclass(frozen=True)
class Rows:
    """Sequences are freed by dropping the last reference to them. Nothing else ever changes."""

    sequences: list[tightkv.Sequence] = field(default_factory=list)
    history: Tokens = field(default_factory=lambda: np.empty((0, 0), np.int64))
    # How far each row's next position is from its length, as after an image or uncounted padding.
    offsets: Counts = field(default_factory=lambda: np.empty(0, np.int64))
    recurrent: RecurrentState = field(default_factory=dict)
    # Of the model that computed all of this; None if it changed on the way.
    weights: Fingerprint | None = None
    # The RoPE stage of the prompts that begin with these very keys; None if none would.
    stage: int | None = 0
    variant: int = 0  # Tells apart the models that a store has found to differ under one identity.

    @classmethod
    def blank(cls, core: tightkv.Cache, count: int) -> "Rows":
        sequences = [core.sequence() for _ in range(count)]
        return cls(sequences, np.empty((count, 0), np.int64), np.zeros(count, np.int64))

    @property
    def seen(self) -> int:
        """Columns fed so far, with padding and evicted tokens."""
        return int(self.history.shape[1])

    def lengths(self) -> Counts:
        return np.array([sequence.length() for sequence in self.sequences], np.int64)

    def fork(self) -> "Rows":
        return replace(self, sequences=[sequence.fork() for sequence in self.sequences])

    def select(self, rows: list[int]) -> "Rows":
        """These rows, in this order. They take over the sequences, and one that repeats forks."""
        sequences = [
            self.sequences[row].fork() if row in rows[:index] else self.sequences[row]
            for index, row in enumerate(rows)
        ]
        return replace(
            self,
            sequences=sequences,
            history=self.history[rows],
            offsets=self.offsets[rows],
            recurrent={name: tensor[rows] for name, tensor in self.recurrent.items()},
        )

    def emptied(self, rows: int) -> "Rows":
        """So many rows of no tokens, which still know their protected positions."""
        if not self.sequences:
            return self
        kept = self.fork().select([row * len(self.sequences) // rows for row in range(rows)])
        for sequence in kept.sequences:
            sequence.truncate(0)
        return Rows(kept.sequences, kept.history[:, :0], kept.offsets * 0)

    def start_of(self, prompt: Tokens) -> "Rows | None":
        """Forks that hold as many columns of `prompt` as these rows can give, however it is padded.

        None if they cannot go back that far: a recurrent state never can, and a window not far.
        """
        real, held = prompt != PADDING, [row[row != PADDING] for row in self.history]
        sources, columns = [], prompt.shape[1]
        for row, tokens in enumerate(prompt):
            common = [common_length(tokens[real[row]], other) for other in held]
            own = row * len(held) // len(prompt)
            sources.append(own if common[own] == max(common) else int(np.argmax(common)))
            columns = min([columns, *np.flatnonzero(real[row])[max(common) :][:1]])
        if self.recurrent:
            whole = real[:, :columns].cumsum(1) == self.lengths()[sources, None]
            # Padding after a token changes the state, so it must be the same on both sides.
            own_rows = _without_left_padding(self.history[sources])
            ends = np.flatnonzero(whole.all(0)) + 1
            columns = max(
                (end for end in ends if _without_left_padding(prompt[:, :end]) == own_rows),
                default=0,
            )
        lengths = real[:, :columns].sum(1)
        cuts_media = any(
            (held[i][n:] <= MEDIA).any() for i, n in zip(sources, lengths, strict=True)
        )
        if not lengths.any() or (cuts_media and self.offsets.any()):
            return None
        start = self.fork().select(sources)
        try:
            for sequence, length in zip(start.sequences, lengths, strict=True):
                sequence.truncate(length)
        except ValueError:
            return None
        return replace(start, history=prompt[:, :columns])


def longest_start(prompt: Tokens, candidates: list[Rows], present: Rows) -> Rows:
    """The most of `prompt` that one of `candidates` gives; of equals, the first."""
    best = Rows()
    for rows in candidates:
        start = rows.start_of(prompt) if rows.seen and best.seen < prompt.shape[1] else None
        best = start if start is not None and start.seen > best.seen else best
    return best if best.seen else present.emptied(len(prompt))


def _without_left_padding(tokens: Tokens) -> list[bytes]:
    return [row[np.logical_or.accumulate(row != PADDING)].tobytes() for row in tokens]


def join_rows(parts: list[Rows], history: Tokens) -> Rows:
    """One batch of rows that were read alone. One without tokens has no recurrent state yet."""
    fullest = max(parts, key=lambda part: part.seen)
    recurrent = {
        name: torch.cat([part.recurrent.get(name, torch.zeros_like(tensor)) for part in parts])
        for name, tensor in fullest.recurrent.items()
    }
    return replace(
        fullest,
        sequences=[part.sequences[0] for part in parts],
        history=history,
        offsets=np.concatenate([part.offsets for part in parts]),
        recurrent=recurrent,
        stage=None if any(part.stage is None for part in parts) else fullest.stage,
        variant=max(part.variant for part in parts),
    )
