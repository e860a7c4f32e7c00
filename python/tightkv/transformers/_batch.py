"""What a TightCache is, what it holds, and the one way in which that changes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from transformers import Cache, PreTrainedModel

import tightkv
from tightkv.transformers._dense import dense_tensors
from tightkv.transformers._forward_pass import ForwardPass, Observer
from tightkv.transformers._identity import Fingerprint, fingerprint, model_identity
from tightkv.transformers._layers import RecurrentState, make_layers
from tightkv.transformers._layout import Layout, per_layer
from tightkv.transformers._rows import Rows
from tightkv.transformers._store import ModelStore
from tightkv.transformers._tokens import Tokens

# The ends of this turn's prompt and the last one's, to regenerate an answer or edit a question.
_CHECKPOINTS = 2


@dataclass(frozen=True)
class State:
    """All that outlasts a call. A call works on forks, so an earlier state stays as it was."""

    rows: Rows = field(default_factory=Rows)
    checkpoints: tuple[Rows, ...] = ()  # To go back to, for layers that cannot be cut.
    # While `drafting`, a pass may end in tokens that `crop` takes back to `before_draft`.
    drafting: bool = False
    before_draft: Rows | None = None


@dataclass(frozen=True)
class Call:
    """What is known only while a call runs. The calls inside it inherit that."""

    prompt: Tokens | None = None  # With its marks.
    weights: Fingerprint | None = None  # Of the model, if there is a prompt.
    missing_ids: torch.Tensor | None = None  # What `generate` was not given of the prompt.
    counts_positions: bool = False  # Its text goes on wherever the rows' positions end.
    will_evict: bool = False
    uses_store: bool = True
    observer: Observer | None = None
    forward_pass: ForwardPass | None = None


class Batch:
    def __init__(
        self,
        layout: Layout,
        options: dict[str, Any],
        store: ModelStore | None = None,
        salt: str = "",
        *,
        model: Any = None,  # Unknown after unpickling, until the first call.
        is_named: bool = False,  # Whether the identity is the caller's, and not a hash.
        core: tightkv.Cache | None = None,
    ) -> None:
        self.layout = layout.stored_with(options)
        self.options, self.store, self.salt = options, store, salt
        self.model, self.is_named = model, is_named
        self.core = core or (tightkv.Cache(**options) if store is None else store._cache)
        self.kv_heads: list[int] = per_layer(options, "kv_heads")
        self.windows: list[int | None] = per_layer(options, "window")
        self.scores_or_evicts = any(options.get(name) is not None for name in ("policy", "budget"))
        self.layers = make_layers(self, layout.kinds, {})
        self._lock = threading.RLock()
        self._state, self._call = State(), Call()

    @property
    def state(self) -> State:
        return self._state

    @property
    def call(self) -> Call:
        return self._call

    @property
    def rows(self) -> Rows:
        return self._state.rows

    @property
    def seen(self) -> int:
        return self._state.rows.seen

    @contextmanager
    def calling(self, *, trial: bool = False, **facts: Any) -> Iterator[None]:
        """Threads take turns. A call that fails, or is only a `trial`, leaves no trace."""
        with self._lock:
            state, outer = self._state, self._call
            try:
                self._call = replace(outer, **facts)
                yield
                state = state if trial else self._state
            finally:
                self._state, self._call = state, outer

    @contextmanager
    def reading(self, prompt: Tokens, **facts: Any) -> Iterator[None]:
        """A call whose passes go over `prompt`, and on."""
        with self._lock:
            weights = self._call.weights or self.fingerprint()
            with self.calling(prompt=prompt, weights=weights, **facts):
                yield

    def change(self, **changes: Any) -> None:
        with self._lock:
            changes.setdefault("before_draft", None)
            self._state = replace(self._state, **changes)

    def start_from(self, rows: Rows) -> None:
        """Takes rows that did not grow from the present ones, whose past is then of no use."""
        self.change(rows=rows, checkpoints=())
        if rows.seen:
            self.keep_checkpoint()

    def keep_checkpoint(self) -> None:
        can_be_cut = not any(self.windows) and not self.layout.recurrent_shapes
        # Checkpoints hold pages, which a caller who counts bytes has not asked for.
        if not can_be_cut and self.options.get("max_bytes") is None:
            self.change(checkpoints=(self.rows.fork(), *self.state.checkpoints)[:_CHECKPOINTS])

    def fork(self) -> "Batch":
        with self._lock:
            settings = self.layout, self.options, self.store, self.salt
            twin = Batch(*settings, model=self.model, is_named=self.is_named, core=self.core)
            twin.change(rows=self.rows.fork(), checkpoints=self.state.checkpoints)
        return twin

    def fingerprint(self) -> Fingerprint:
        return fingerprint(self.model, reads_weights=not self.is_named)

    def claim(self, model: PreTrainedModel) -> None:
        """Checks that `model` is the cache's, or its base. Call it before `calling`."""
        with self._lock:
            if self._call.forward_pass is not None:  # The model is calling one of its parts.
                return
            if self.model is None:
                identity = self.options["identity"]
                if not self.is_named and model_identity(model) != identity:
                    raise ValueError(
                        f"this TightCache was pickled from another model, {identity!r}; "
                        "make one with TightCache(model)"
                    )
                self.model = model
                self.change(rows=replace(self.rows, weights=self.fingerprint()))
        if model is not self.model and model.base_model is not self.model.base_model:
            raise ValueError(
                "this TightCache was made for another model; make one with TightCache(model)"
            )

    def identity(self) -> str:
        """Of the model that computed the rows. Unless it was given, this reads all its weights."""
        if self.is_named or self.model is None:
            return str(self.options["identity"])
        now = self.fingerprint()
        if self.seen and self.rows.weights != now:
            raise ValueError(
                "the model's weights or adapters have changed since it filled this cache, so no "
                "identity describes it; save before such a change, or pass identity= to TightCache"
            )
        return model_identity(self.model, now)

    # The rest is for the layers.

    def renew_layers(self, recurrent: RecurrentState) -> None:
        self.layers[:] = make_layers(self, self.layout.kinds, recurrent)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def stage(self, index: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        if self._call.forward_pass is None:
            raise RuntimeError(
                "TightCache.update() was called outside a forward pass of the model that the "
                "cache was made for; make one with TightCache(model) and pass it to that model"
            )
        self._call.forward_pass.stage(index, keys, values)

    def mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Its width and its first token. A mask that nobody reads need only cover the last."""
        current = self._call.forward_pass
        width = query_length if current and current.reads_masks else 1
        return width, self.seen + query_length - width

    def dense(self, index: int) -> tuple[torch.Tensor, torch.Tensor] | tuple[None, None]:
        with self._lock:
            if self._call.forward_pass is not None:
                return None, None
            return dense_tensors(self.layout, self.rows, index)


class BatchCache(Cache):
    """As much of a Transformers cache as a forward pass needs."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        super().__init__(layers=batch.layers)


def find_batch(*values: object) -> Batch | None:
    """That of the TightCache among `values`, if there is one."""
    return next((value._batch for value in values if isinstance(value, BatchCache)), None)


def batch_of(tight_cache: Cache) -> Batch:
    assert isinstance(tight_cache, BatchCache)
    return tight_cache._batch
