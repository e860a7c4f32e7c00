"""TightCache: the Transformers cache interface over a `Batch`."""

import operator
import os
from dataclasses import replace
from functools import partial
from typing import Any, SupportsIndex

import numpy as np
import torch
from transformers import Cache, PreTrainedModel

import tightkv
from tightkv import _convert
from tightkv._options import PolicyArgument
from tightkv._snapshot_settings import saved_keywords
from tightkv.transformers._batch import Batch
from tightkv.transformers._evicting import evict_row
from tightkv.transformers._hooks import install_hooks
from tightkv.transformers._identity import glance, model_identity
from tightkv.transformers._layout import per_layer
from tightkv.transformers._lengths import rope_stage
from tightkv.transformers._model import plain_model
from tightkv.transformers._policies import NO_POLICY
from tightkv.transformers._prefill import go_back
from tightkv.transformers._probe import layout_of
from tightkv.transformers._replaying import replaying_policy
from tightkv.transformers._rows import Rows
from tightkv.transformers._saving import (
    RowSequence,
    from_tensors,
    load_rows,
    save_batch,
    to_tensors,
)
from tightkv.transformers._store import ModelStore, StoreArgument, given_options
from tightkv.transformers._tokens import PADDING


class TightCache(Cache):
    """A paged, quantized cache for `model.generate` or `model(...)`.

    `generate` takes the whole conversation, and goes on from what the cache has of it.

    `options` are the keywords of `tightkv.Cache`. Shapes, windows, `rope`, `dtype` and `identity`
    come from the model unless they are given. A `budget` brings the default policy, and a policy
    its summaries. `skip_values` is on at 4 bits and below. The model still works with stock caches
    afterwards.

    With a `store` (a directory, a Redis URL or a `ModelStore`), `generate` starts from the longest
    prefix of its prompt that was stored with the same `salt`, and stores what is new.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        store: StoreArgument = None,
        salt: str | None = None,
        **options: Any,
    ) -> None:
        model, given = plain_model(model), given_options(options, store)
        _check_core_policy(given.get("policy"))
        layout, default_salt = layout_of(model), given.pop("salt", "")
        salt = _convert.text("salt", default_salt if salt is None else salt)
        if isinstance(store, ModelStore):
            store._check_fits(model, options)
        elif isinstance(store, tightkv.PrefixStore):
            raise TypeError(
                "store is a plain PrefixStore; pass ModelStore(model), a directory or a URL"
            )
        elif store is not None:
            store = ModelStore._for_one_cache(model, store, options)
        elif salt:
            raise ValueError(f"salt is {salt!r}, but there is no store; pass one, or no salt")
        full = layout.core_options(given) if store is None else store._options
        self._hold(Batch(layout, full, store, salt))
        self._batch.model, self._batch.is_named = model, "identity" in given
        if full.get("budget") is not None:
            self._batch.warn_if_nothing_can_be_evicted()
        self._classes = type(model), type(model.base_model)
        install_hooks(*self._classes)

    def _hold(self, batch: Batch) -> None:
        self._batch = batch
        super().__init__(layers=batch.layers)

    @property
    def sequences(self) -> tuple[tightkv.Sequence, ...]:
        """Each row's sequence, without its padding, to read, protect or thin.

        Any call on the model or the cache may replace them, so do not hold on to them. Asking for
        them drops the checkpoints that let the cache go back past a window.
        """
        batch = self._batch
        batch.checkpoints = []  # They would bring back what the caller changes.
        return tuple(RowSequence(row, batch.identity) for row in batch.rows.sequences)

    def evict(self, keep: float, *, share: str | None = None) -> None:
        """Keeps that fraction of the tokens held in each row; see `tightkv.Sequence.evict`.

        A row too short to gain from it keeps more, or all. Without a `policy`, the model reads the
        tokens again to score them.
        """
        check_keep(keep)
        batch = self._batch
        with batch.lock:
            # One row changes in place, so that eviction works in a full cache.
            rows = batch.rows if self.batch_size == 1 else batch.rows.fork()
            for sequence, history in zip(rows.sequences, rows.history, strict=True):
                evict_row(batch, sequence, history, keep, share, TightCache)
            batch.start_from(rows)
        if keep < 1:
            batch.warn_if_nothing_can_be_evicted()

    def remove(self, start: int, stop: int) -> None:
        """Drops tokens `start` to `stop - 1` of every row, and moves the later ones down.

        The positions count padding. The later tokens are not read again, so they still bear the
        influence of what was dropped. Afterwards, give `generate` the conversation without it.
        """
        batch = self._batch
        with batch.lock:
            start, stop = _convert.whole("start", start, 64), _convert.whole("stop", stop, 64)
            _check_removable(batch, start, stop)
            rows = batch.rows.fork()
            for sequence, real in zip(rows.sequences, rows.history != PADDING, strict=True):
                sequence.remove(real[:start].sum(), real[:stop].sum(), close_gap=True)
            batch.start_from(replace(rows, history=np.delete(rows.history, np.s_[start:stop], 1)))

    def stats(self) -> tightkv.Stats:
        """The memory of the pages of all rows, forks and checkpoints, without recurrent states."""
        return self._batch.core.stats()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes all rows and their token ids to one snapshot; see `tightkv.Sequence.save`."""
        save_batch(self._batch, path)

    @classmethod
    def load(
        cls, model: PreTrainedModel, path: str | os.PathLike[str], **options: Any
    ) -> "TightCache":
        """The cache that was saved, with its settings. Another model raises `SnapshotError`."""
        model, saved, store = plain_model(model), saved_keywords(path), options.get("store")
        del saved["identity"]
        given = given_options(options, store)
        if not isinstance(store, ModelStore):
            identity = given["identity"] if "identity" in given else model_identity(model)
            options = saved | options | {"identity": identity}
            options["policy"] = options["policy"] or NO_POLICY
        cache = cls(model, **options)
        batch = cache._batch
        batch.is_named = "identity" in given
        if isinstance(store, ModelStore) and store._change(model, glance(model)) != "":
            raise tightkv.SnapshotError(
                f"{path}: the model's identity has changed since the store was made; "
                "make a new ModelStore"
            )
        rows = load_rows(batch, path, partial(rope_stage, model.config))
        batch.start_from(rows.computed_by(glance(model)))
        return cache

    def fork(self) -> "TightCache":
        """An independent cache that shares this one's pages. `copy.deepcopy` does the same."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._hold(self._batch.fork())
        return twin

    __copy__ = fork

    def __deepcopy__(self, memo: dict[int, Any]) -> "TightCache":
        return self.fork()

    def __getstate__(self) -> tuple[Any, ...]:
        """Without the model, which the next call supplies."""
        batch = self._batch
        with batch.lock:
            identity = batch.identity()
            # A store's pages are under the name that the model had when it was made.
            store = batch.store if batch.options.get("identity") == identity else None
            settings = batch.layout, batch.options | {"identity": identity}, store, batch.salt
            return self._classes, settings, batch.is_named, to_tensors(batch.rows, identity)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._classes, settings, is_named, tensors = state
        self._hold(batch := Batch(*settings))
        batch.is_named, batch.rows = is_named, from_tensors(batch, tensors, [])
        install_hooks(*self._classes)

    def __repr__(self) -> str:
        rows, tokens = self._batch.rows.history.shape
        return f"TightCache(rows={rows}, tokens={tokens}, bytes={self.stats().bytes})"

    # The rest is Transformers' interface. The stock methods loop over layers; ours span them.

    @property
    def batch_size(self) -> int:
        return len(self._batch.rows.sequences) or -1

    @property
    def is_initialized(self) -> bool:
        return self._batch.seen > 0

    def reset(self) -> None:
        with self._batch.lock:
            self._batch.start_from(Rows())

    def crop(self, tokens_to_remove: SupportsIndex) -> None:
        """Takes back the last `-tokens_to_remove` tokens.

        Where a window or a recurrent state cannot go back so far, the model reads some again.
        """
        count, batch = -operator.index(tokens_to_remove), self._batch
        with batch.lock:
            if not 0 <= count <= batch.seen:
                raise ValueError(
                    f"crop got {-count}, expected minus the number of tokens to remove, "
                    f"from {-batch.seen} to 0"
                )
            if count == batch.seen > 0:
                self.reset()
            elif count:
                go_back(self, batch.seen - count)
            batch.before_draft = None

    def activate_past_recording(self, **kwargs: Any) -> None:
        """From now on, `crop` also undoes what the last pass's tokens scored or evicted."""
        self._batch.drafting = True

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        batch = self._batch
        with batch.lock:
            if self.is_initialized:
                rows = torch.arange(self.batch_size)[beam_idx].tolist()
                batch.rows = batch.rows.select(rows) if rows else Rows()

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self.reorder_cache(indices)
        self._batch.checkpoints = []  # They would hold on to the other rows.

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(max(self.batch_size, 0)).repeat_interleave(repeats))


def check_keep(keep: float) -> None:
    if not 0 < keep <= 1:
        raise ValueError(f"keep is {keep}, expected a fraction in (0, 1]; 0.25 keeps a quarter")


def _check_core_policy(policy: PolicyArgument) -> None:
    if replaying := replaying_policy(policy):
        raise ValueError(
            f"policy {replaying.name!r} asks the model to repeat its context, which takes a "
            f"tokenizer; use Context(model, tokenizer, text, policy={replaying.name!r}, keep=...)"
        )


def _check_removable(batch: Batch, start: int, stop: int) -> None:
    if not 0 <= start <= stop <= batch.seen:
        raise ValueError(
            f"remove got start {start} and stop {stop}, expected 0 <= start <= stop <= {batch.seen}"
        )
    ropes = per_layer(batch.options, "rope")
    if batch.layout.recurrent_shapes:
        layer = next(iter(batch.layout.recurrent_shapes)).partition(".")[0]
        reason = f"Layer {layer} has a recurrent state, from which no token can be taken"
    elif None in ropes:
        reason = batch.layout.why_no_rope(ropes.index(None))
    elif batch.rows.offsets.any() and (batch.rows.history[:, start:stop] < 0).any():
        reason = "They include an image or padding, whose positions are not those of text"
    else:
        return
    raise ValueError(
        f"cannot remove tokens {start} to {stop - 1}. {reason}; give generate() the shorter "
        "conversation, and it reads the rest again"
    )
