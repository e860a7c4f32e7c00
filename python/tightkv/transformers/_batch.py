"""The state behind a TightCache, which changes by whole forward passes only."""

import copy
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from transformers import Cache, PreTrainedModel

import tightkv
from tightkv.transformers._forward_pass import ForwardPass, Observer
from tightkv.transformers._identity import glance, model_identity
from tightkv.transformers._layers import make_layers
from tightkv.transformers._layout import Layout, per_layer
from tightkv.transformers._rows import Rows
from tightkv.transformers._store import ModelStore
from tightkv.transformers._tokens import Tokens

# The ends of this turn's prompt and the last one's, to regenerate an answer or edit a question.
_CHECKPOINTS = 2


class Batch:
    """Whoever changes it holds `lock`, so threads take turns."""

    def __init__(
        self, layout: Layout, options: dict[str, Any], store: ModelStore | None, salt: str
    ) -> None:
        self.layout, self.options, self.store, self.salt = layout, options, store, salt
        self.core = tightkv.Cache(**options) if store is None else store._cache
        self.kv_heads: list[int] = per_layer(options, "kv_heads")
        self.windows: list[int | None] = per_layer(options, "window")
        self.scores_or_evicts = any(options.get(name) is not None for name in ("policy", "budget"))
        self.model: Any = None  # Unknown after unpickling, until the first call.
        self.is_named = False  # Whether the identity is the caller's, and not a hash.
        self.observer: Observer | None = None
        self._start(Rows(), [])

    def _start(self, rows: Rows, checkpoints: list[Rows]) -> None:
        self.lock = threading.RLock()
        self._rows = rows
        self.layers = make_layers(self, self.layout.kinds, {})
        # Earlier rows to go back to, for layers that cannot be cut.
        self.checkpoints = checkpoints
        # While `drafting`, a pass may end in tokens that `crop` takes back to `before_draft`.
        self.drafting = False
        self.before_draft: Rows | None = None
        self.current: ForwardPass | None = None
        # While `reading`, the prompt with its marks, and a glance at the model.
        self.prompt: Tokens | None = None
        self.weights: object = None
        self.missing_ids: torch.Tensor | None = None  # What `generate` was not given of it.
        self.counts_positions = False  # Its text goes on wherever the rows' positions end.
        self.undo: Rows | None = None

    @property
    def rows(self) -> Rows:
        return self._rows

    @rows.setter
    def rows(self, rows: Rows) -> None:
        self._rows, self.before_draft = rows, None

    @property
    def seen(self) -> int:
        return self._rows.seen

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def stage(self, index: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        if self.current is None:
            raise RuntimeError(
                "TightCache.update() was called outside a forward pass of the model that the "
                "cache was made for; make one with TightCache(model) and pass it to that model"
            )
        self.current.stage(index, keys, values)

    def mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Its width and its first token. A mask that nobody reads need only cover the last."""
        width = query_length if self.current and self.current.reads_masks else 1
        return width, self.seen + query_length - width

    def claim(self, model: PreTrainedModel) -> None:
        """Checks that `model` is the cache's, or a part of it."""
        if self.model is None:
            identity = self.options["identity"]
            if not self.is_named and model_identity(model) != identity:
                raise ValueError(
                    f"this TightCache was pickled from another model, {identity!r}; "
                    "make one with TightCache(model)"
                )
            self.model = model
            self.rows = self.rows.computed_by(glance(model))
        if model is not self.model and model.base_model is not self.model.base_model:
            raise ValueError(
                "this TightCache was made for another model; make one with TightCache(model)"
            )

    def identity(self) -> str:
        """Of the model that computed the rows. Unless it was given, this reads all its weights."""
        if self.is_named or self.model is None:
            return str(self.options["identity"])
        if self.seen and self.rows.weights != glance(self.model):
            raise ValueError(
                "the model's weights or adapters have changed since it filled this cache, so no "
                "identity describes it; save before such a change, or pass identity= to TightCache"
            )
        return model_identity(self.model)

    @contextmanager
    def reading(self, prompt: Tokens) -> Iterator[None]:
        """For passes over `prompt` and on. If the first of them fails, the rows are as before."""
        with self.lock:
            outer = self.prompt
            if outer is None:
                self.weights, self.undo = glance(self.model), self.rows
            self.prompt = prompt
            try:
                yield
            except BaseException:
                self.rows = self.undo or self.rows
                raise
            finally:
                self.prompt = outer
                self.undo = None if outer is None else self.undo

    def longest_start(self, prompt: Tokens, candidates: list[Rows]) -> Rows:
        """The most of `prompt` that one of `candidates` gives; of equals, the first."""
        best = Rows()
        for rows in candidates:
            start = rows.start_of(prompt) if rows.seen and best.seen < prompt.shape[1] else None
            best = start if start is not None and start.seen > best.seen else best
        return best if best.seen else self.rows.emptied(len(prompt))

    def keep_checkpoint(self) -> None:
        can_be_cut = not any(self.windows) and not self.layout.recurrent_shapes
        # Checkpoints hold pages, which a caller who counts bytes has not asked for.
        if not can_be_cut and self.options.get("max_bytes") is None:
            self.checkpoints = [self.rows.fork(), *self.checkpoints][:_CHECKPOINTS]

    def start_from(self, rows: Rows) -> None:
        """Takes rows that did not grow from the present ones, whose past is then of no use."""
        self.rows, self.checkpoints = rows, []
        if rows.seen:
            self.keep_checkpoint()

    def warn_if_nothing_can_be_evicted(self) -> None:
        if all(self.windows):
            shortest = min(filter(None, self.windows))
            idle = shortest >= self.layout.position_limit
            warnings.warn(
                f"nothing can be evicted: every layer keeps a window of {shortest:,} tokens or "
                f"more; {'pass window=None' if idle else 'leave out keep and budget'}",
                stacklevel=3,
            )

    def blank(self, count: int) -> Rows:
        sequences = [self.core.sequence() for _ in range(count)]
        return Rows(sequences, np.empty((count, 0), np.int64), np.zeros(count, np.int64))

    def fork(self) -> "Batch":
        with self.lock:
            twin = copy.copy(self)
            twin._start(self.rows.fork(), self.checkpoints)
        return twin


def find_batch(*values: object) -> Batch | None:
    """The state of the TightCache among `values`, if there is one."""
    for value in values:
        if isinstance(value, Cache) and isinstance(batch := getattr(value, "_batch", None), Batch):
            return batch
    return None


def batch_of(tight_cache: Cache) -> Batch:
    batch = find_batch(tight_cache)
    assert batch is not None
    return batch
