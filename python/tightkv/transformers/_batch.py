"""The state behind a TightCache: a sequence per row, changed by whole forward passes only."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

import tightkv
from tightkv.transformers._forward_pass import AttentionCall, ForwardPass, Observer
from tightkv.transformers._tokens import NO_TOKENS, PADDING, Tokens, expand_rows

# How far the core can always roll back a layer with a window.
_SURE_ROLLBACK = 64


@dataclass
class _Draft:
    """What is needed to take a pass back and run it again with fewer tokens."""

    sequences_before: list[tightkv.Sequence]
    history_before: Tokens
    calls: list[AttentionCall] = field(default_factory=list)


class Batch:
    """The rows of a batch. Sequences are freed by dropping the last reference to them."""

    def __init__(
        self,
        cache: tightkv.Cache,
        decoder: object,
        *,
        kv_heads: list[int],
        windows: list[int | None],
        scores_or_evicts: bool,
        store: tightkv.PrefixStore | None,
    ) -> None:
        self.cache = cache
        self.decoder = decoder
        self.kv_heads = kv_heads
        self.windows = windows
        self.sequences: list[tightkv.Sequence] = []
        self.history = NO_TOKENS
        self.store = store
        # The last history that is known to come from its token ids alone, and so may be stored.
        self.stored_history: Tokens | None = None
        # Whether a pass may end in draft tokens that `crop` will take back.
        self.drafting = False
        self.observer: Observer | None = None
        self.scores_or_evicts = scores_or_evicts
        self._pass: ForwardPass | None = None
        self._staged: tuple[torch.Tensor, torch.Tensor] | None = None
        self._draft: _Draft | None = None

    @property
    def seen(self) -> int:
        """Columns fed so far, with padding and evicted tokens."""
        return int(self.history.shape[1])

    def begin_pass(self, tokens: Tokens) -> None:
        self.settle()
        rows, columns = tokens.shape
        if self.drafting and self.scores_or_evicts:
            self._draft = _Draft(self.sequences, self.history)
        # A pass that truncation could not undo runs on forks, which replace the rows at its end.
        beyond_rollback = columns > _SURE_ROLLBACK and any(self.windows)
        if not self.sequences:
            sequences = [self.cache.sequence() for _ in range(rows)]
        elif rows != len(self.sequences) or self._draft or beyond_rollback:
            copies = rows // len(self.sequences)
            sequences = [sequence.fork() for sequence in self.sequences for _ in range(copies)]
        else:
            sequences = self.sequences
        self._pass = ForwardPass(self.cache, sequences, tokens)

    def stage(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Notes what a layer passed to `update`. It is stored when its queries arrive."""
        if self._pass is None:
            raise RuntimeError(
                "TightCache.update() was called outside a forward pass of the model that the "
                "cache was made for; make one with TightCache(model) and pass it to that model"
            )
        if self._staged is not None:
            raise RuntimeError(
                "the model computes attention itself from what the cache returns, but a "
                "TightCache returns only the new tokens; use a stock cache"
            )
        self._staged = keys, values

    def attend_staged(self, call: AttentionCall) -> torch.Tensor:
        staged, self._staged = self._staged, None
        if staged is None or call.keys is not staged[0] or call.values is not staged[1]:
            raise RuntimeError(
                f"layer {call.layer} computes on the keys or values that the cache returns, but "
                "a TightCache returns only the new tokens; use a stock cache"
            )
        return self._attend(call)

    def abandon_pass(self) -> bool:
        """Undoes a pass that stopped before its last layer, and says whether there was one."""
        unfinished, self._pass, self._staged = self._pass, None, None
        if unfinished is None:
            return False
        self._draft = None
        if unfinished.sequences is self.sequences:
            for sequence, row in zip(self.sequences, self.history, strict=True):
                sequence.truncate(_length(row))
        return True

    def settle(self) -> None:
        """Leaves the rows as the only state: no unfinished pass, and no draft to take back."""
        self.abandon_pass()
        self._draft = None

    def crop(self, columns: int) -> None:
        """Takes back the last `columns` columns."""
        self.abandon_pass()
        draft, self._draft = self._draft, None
        if columns == 0:
            return
        kept = self.history[:, : self.seen - columns]
        if draft is not None and kept.shape[1] >= draft.history_before.shape[1]:
            self._replay(draft, kept[:, draft.history_before.shape[1] :])
        elif kept.shape[1] == 0:
            self.select([])
        else:
            self.change_all(lambda row, sequence: sequence.truncate(_length(kept[row])))
            self.history = kept

    def change_all(self, change: Callable[[int, tightkv.Sequence], None]) -> None:
        """Applies `change` to every row and its sequence, or to none if it fails on one."""
        self.settle()
        alone = len(self.sequences) == 1
        sequences = self.sequences if alone else [row.fork() for row in self.sequences]
        for row, sequence in enumerate(sequences):
            change(row, sequence)
        self.sequences = sequences

    def select(self, rows: list[int]) -> None:
        """Keeps these rows, in this order. A row that repeats is forked."""
        self.settle()
        self.sequences = [
            self.sequences[row].fork() if row in rows[:index] else self.sequences[row]
            for index, row in enumerate(rows)
        ]
        self.history = self.history[rows] if rows else NO_TOKENS

    def replace(self, sequences: list[tightkv.Sequence], history: Tokens) -> None:
        """Takes rows that were computed elsewhere."""
        self.settle()
        self.sequences, self.history = sequences, history

    def fork(self) -> "Batch":
        self.settle()
        twin = copy.copy(self)
        twin.sequences = [sequence.fork() for sequence in self.sequences]
        return twin

    def _attend(self, call: AttentionCall) -> torch.Tensor:
        current = self._pass
        assert current is not None
        output = current.attend(call, self.observer)
        if self._draft is not None:
            self._draft.calls.append(call)
        if current.next_layer == len(self.windows):
            past = expand_rows(self.history, len(current.tokens))
            history = np.concatenate([past, current.tokens], axis=1)
            self.sequences, self.history, self._pass = current.sequences, history, None
        return output

    def _replay(self, draft: _Draft, accepted: Tokens) -> None:
        # Scoring and eviction cannot be undone, so rejected tokens must never have arrived.
        self.sequences, self.history = draft.sequences_before, draft.history_before
        if accepted.size:
            self.begin_pass(accepted)
            for call in draft.calls:
                self._attend(call.first(accepted.shape[1]))
            self.settle()


def _length(row: Tokens) -> int:
    return int(np.count_nonzero(row != PADDING))
