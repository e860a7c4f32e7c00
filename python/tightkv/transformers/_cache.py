"""TightCache: the Transformers cache interface over a `Batch`."""

import operator
import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, SupportsIndex

import numpy as np
import torch
from transformers import PreTrainedModel

import tightkv
from tightkv import _convert
from tightkv._core import DEFAULT_RECENT
from tightkv._options import as_policy
from tightkv._snapshot_settings import saved_keywords
from tightkv.transformers._batch import Batch, BatchCache
from tightkv.transformers._hooks import hook_offloaded, install_hooks
from tightkv.transformers._identity import model_identity
from tightkv.transformers._layout import per_layer
from tightkv.transformers._lengths import rope_stage
from tightkv.transformers._model import plain_model
from tightkv.transformers._policies import check_keep, safe_keep
from tightkv.transformers._prefill import go_back
from tightkv.transformers._probe import layout_of
from tightkv.transformers._row_sequence import RowSequence
from tightkv.transformers._rows import Rows
from tightkv.transformers._saving import from_tensors, load_rows, save_batch, to_tensors
from tightkv.transformers._scoring import complete_scores
from tightkv.transformers._store import ModelStore, StoreArgument, given_options
from tightkv.transformers._tokens import PADDING


class TightCache(BatchCache):
    """A paged, quantized cache for `model.generate` or `model(...)`.

    `generate` takes the whole conversation, and goes on from what the cache has of it.

    `options` are the keywords of `tightkv.Cache`. Shapes, windows, `rope`, `dtype` and `identity`
    come from the model unless they are given. Eviction leaves summaries.
    `skip_values` is on at 4 bits and below. The model still works with stock caches
    afterwards.

    With a `store` (a directory, a Redis URL or a `ModelStore`), `generate` starts from the longest
    prefix of its prompt that was stored with the same `salt`, and stores what is new. With a
    directory and a `working_set`, the pages outside that set leave memory.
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
        if (policy := as_policy(given.get("policy"))) and policy.name == "kvzip":
            raise ValueError(
                "policy 'kvzip' asks the model to repeat its context, which takes a tokenizer; "
                "use Context(model, tokenizer, text, policy='kvzip', keep=...)"
            )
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
        super().__init__(
            Batch(layout, full, store, salt, model=model, is_named="identity" in given)
        )
        if full.get("budget") is not None:
            warn_if_nothing_can_be_evicted(self._batch)
        self._classes = type(model), type(model.base_model)
        install_hooks(*self._classes)
        hook_offloaded(model)

    @property
    def sequences(self) -> tuple[tightkv.Sequence, ...]:
        """Each row's sequence, without its padding, to read, protect or thin.

        Any call on the model or the cache may replace them, so do not hold on to them. Asking for
        them drops the checkpoints that let the cache go back past a window.
        """
        batch = self._batch
        with batch.calling():
            # They would bring back what the caller changes.
            batch.change(checkpoints=(), before_draft=batch.state.before_draft)
            rows = zip(batch.rows.sequences, batch.rows.history, strict=True)
            return tuple(RowSequence(sequence, batch, history) for sequence, history in rows)

    def evict(self, keep: float, *, share: str | None = None) -> None:
        """Keeps that fraction of the tokens held in each row; see `tightkv.Sequence.evict`.

        A row too short to gain from it keeps more, or all. The model reads again any text that has
        no scores yet.
        """
        check_keep(keep)
        batch = self._batch
        with batch.calling():
            # A lone row changes in one step, and so in place, so that a full cache can evict.
            one_step = (
                self.batch_size == 1 and not batch.rows.sequences[0]._native.unscored_length()
            )
            rows = batch.rows if one_step else batch.rows.fork()
            recent = batch.options.get("recent", DEFAULT_RECENT)
            for sequence, history in zip(rows.sequences, rows.history, strict=True):
                kept = safe_keep(keep, sequence.length(), recent) or 1
                if kept < 1:
                    complete_scores(batch, sequence, history)
                sequence.evict(kept, share=share)
            batch.start_from(rows)
        if keep < 1:
            warn_if_nothing_can_be_evicted(batch)

    def remove(self, start: int, stop: int) -> None:
        """Drops tokens `start` to `stop - 1` of every row, and moves the later ones down.

        The positions count padding. The later tokens are not read again, so they still bear the
        influence of what was dropped. Afterwards, give `generate` the conversation without it.
        """
        batch = self._batch
        with batch.calling():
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
        cache = cls(model, **options)
        loaded = cache._batch
        settings = loaded.layout, loaded.options, loaded.store, loaded.salt
        batch = Batch(*settings, model=model, is_named="identity" in given, core=loaded.core)
        BatchCache.__init__(cache, batch)
        weights = batch.fingerprint()
        if isinstance(store, ModelStore) and store._change(model, weights) != "":
            raise tightkv.SnapshotError(
                f"{path}: the model's identity has changed since the store was made; "
                "make a new ModelStore"
            )
        rows = load_rows(batch, path, partial(rope_stage, model.config))
        batch.start_from(replace(rows, weights=weights))
        return cache

    def fork(self) -> "TightCache":
        """An independent cache that shares this one's pages. `copy.deepcopy` does the same."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        BatchCache.__init__(twin, self._batch.fork())
        return twin

    __copy__ = fork

    def __deepcopy__(self, memo: dict[int, Any]) -> "TightCache":
        return self.fork()

    def __getstate__(self) -> tuple[Any, ...]:
        """Without the model, which the next call supplies, and without a store that has secrets."""
        batch = self._batch
        with batch.calling():
            identity = batch.identity()
            # A store's pages are under the name that the model had when it was made.
            store = batch.store if batch.options.get("identity") == identity else None
            store = None if store is None or store._has_secret or batch.salt else store
            settings = batch.layout, batch.options | {"identity": identity}, store
            return self._classes, settings, batch.is_named, to_tensors(batch.rows, identity)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._classes, settings, is_named, tensors = state
        super().__init__(batch := Batch(*settings, is_named=is_named))
        batch.change(rows=from_tensors(batch, tensors, []))
        install_hooks(*self._classes)

    def __repr__(self) -> str:
        rows, tokens = self._batch.rows.history.shape
        return f"TightCache(rows={rows}, tokens={tokens}, bytes={self.stats().bytes})"

    # The rest is Transformers' interface. The stock methods loop over layers; ours span them.

    def __iter__(self) -> Iterator[tuple[torch.Tensor | None, ...]]:
        """Each layer's keys, values and window, decoded. `DynamicCache(cache)` takes them."""
        batch = self._batch
        if batch.layout.recurrent_shapes:
            raise TypeError(
                "the model has recurrent layers, which are not keys and values; call save(), or "
                "read cache.layers[i].keys of a layer that attends"
            )
        windows = {layer.index: layer.window for layer in batch.layout.attention}
        for index in range(len(batch.layers)):
            window = windows.get(index)
            yield *batch.dense(index), torch.tensor(window) if window else None

    @property
    def batch_size(self) -> int:
        return len(self._batch.rows.sequences) or -1

    @property
    def is_initialized(self) -> bool:
        return self._batch.seen > 0

    def reset(self) -> None:
        self._batch.start_from(Rows())

    def crop(self, tokens_to_remove: SupportsIndex) -> None:
        """Takes back the last `-tokens_to_remove` tokens.

        Where a window or a recurrent state cannot go back so far, the model reads some again.
        """
        count, batch = -operator.index(tokens_to_remove), self._batch
        with batch.calling():
            if not 0 <= count <= batch.seen:
                raise ValueError(
                    f"crop got {-count}, expected minus the number of tokens to remove, "
                    f"from {-batch.seen} to 0"
                )
            if count == batch.seen > 0:
                self.reset()
            elif count:
                go_back(self, batch.seen - count)
            batch.change(before_draft=None)

    def activate_past_recording(self, **kwargs: Any) -> None:
        """From now on, `crop` also undoes what the last pass's tokens scored or evicted."""
        self._batch.change(drafting=True)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        batch = self._batch
        with batch.calling():
            if self.is_initialized:
                rows = torch.arange(self.batch_size)[beam_idx].tolist()
                batch.change(rows=batch.rows.select(rows) if rows else Rows())

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self.reorder_cache(indices)
        self._batch.change(checkpoints=())  # They would hold on to the other rows.

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(max(self.batch_size, 0)).repeat_interleave(repeats))


def warn_if_nothing_can_be_evicted(batch: Batch) -> None:
    if all(batch.windows):
        warnings.warn(
            f"nothing can be evicted: every layer keeps a window of "
            f"{min(filter(None, batch.windows)):,} tokens or more; leave out keep and budget",
            stacklevel=3,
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
