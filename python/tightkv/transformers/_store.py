"""A prefix store that knows its model, and keeps the state of recurrent layers beside the pages."""

import inspect
import os
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

import tightkv
from tightkv._core import PAGE_TOKENS
from tightkv._prefix_store import DEFAULT_MAX_BYTES, DEFAULT_TIMEOUT
from tightkv.transformers._identity import Fingerprint, bytes_digest, fingerprint, model_identity
from tightkv.transformers._layers import RecurrentState
from tightkv.transformers._layout import Layout, per_layer, sinks_of
from tightkv.transformers._model import plain_model
from tightkv.transformers._policies import with_summaries
from tightkv.transformers._probe import layout_of
from tightkv.transformers._rows import Rows
from tightkv.transformers._tokens import PADDING, Tokens

_STATE_WIDTH = 1024  # A recurrent state is stored as the keys and values of one head so wide.


class ModelStore(tightkv.PrefixStore):
    """A `PrefixStore` for any number of `TightCache`s and `Context`s, which share its memory.

    `options` are `TightCache`'s, and become the defaults of every one that is given this store.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        url: str | os.PathLike[str] | None = None,
        *,
        max_bytes: int = DEFAULT_MAX_BYTES,
        timeout: float = DEFAULT_TIMEOUT,
        **options: Any,
    ) -> None:
        self._make(plain_model(model), url, options, max_bytes, timeout)

    @classmethod
    def _for_one_cache(
        cls, model: PreTrainedModel, url: str | os.PathLike[str], options: dict[str, Any]
    ) -> "ModelStore":
        """Here, `max_bytes` is among the options, and limits the cache."""
        store = cls.__new__(cls)
        store._make(model, url, options, DEFAULT_MAX_BYTES, DEFAULT_TIMEOUT)
        return store

    def _make(
        self, model: PreTrainedModel, url: Any, options: dict[str, Any], *limits: float
    ) -> None:
        layout = layout_of(model)
        given = {name: value for name, value in options.items() if name != "salt"}
        full, weights = (
            layout.core_options(given),
            fingerprint(model, reads_weights="identity" not in given),
        )
        if "identity" not in full:
            full["identity"] = model_identity(model, weights)
        is_folder = url is not None and "://" not in str(url)
        if is_folder and full.get("working_set") is not None:
            full.setdefault("page_folder", url)
        self.__setstate__((layout, options, full, url, *limits))
        self._model: Any = weakref.ref(model)
        self._known: tuple[Fingerprint | None, str | None] = weights, ""

    def clear(self) -> None:
        """Drops every entry that is not pinned."""
        super().clear()
        if self._states is not None:
            self._states.clear()

    def stats(self) -> tightkv.PrefixStats:
        stats = super().stats()
        if self._states is None or self._url is not None:
            return stats
        return replace(stats, bytes=stats.bytes + self._states.stats().bytes)

    def __getstate__(self) -> tuple[Any, ...]:
        if self._has_secret:
            raise TypeError(
                "this ModelStore has a salt or a server's URL, which pickling would give away; "
                "make another where it is needed"
            )
        return self._arguments

    def __setstate__(self, arguments: tuple[Any, ...]) -> None:
        """Opens the store, which is empty if it is in memory."""
        self._arguments = arguments
        self._layout: Layout = arguments[0]
        self._given, self._options, self._url, max_bytes, timeout = arguments[1:]
        self._model, self._known = lambda: None, (None, None)
        limits = {"url": self._url, "max_bytes": max_bytes, "timeout": timeout}
        super().__init__(tightkv.Cache(**self._options), **limits)

        self._has_secret = bool(self._given.get("salt")) or "://" in str(self._url)

        windows = per_layer(self._options, "window")
        layer = windows.index(None) if None in windows else 0
        self._first_page = sinks_of(self._options, layer) % PAGE_TOKENS
        self._states = None
        if self._layout.recurrent_shapes:
            incidental = {"rope", "latent", "threads", "max_bytes", "skip_values"}
            incidental |= {"working_set", "page_folder"}
            name = repr(sorted(item for item in self._options.items() if item[0] not in incidental))
            floats = tightkv.Cache(
                1, 1, _STATE_WIDTH, format="exact", dtype="float32", identity=name
            )
            self._states = tightkv.PrefixStore(floats, **limits)

    def _check_fits(self, model: PreTrainedModel, options: Mapping[str, Any]) -> None:
        """Its own model fits whatever has become of its weights."""
        wanted = dict(options)
        if model is not self._model():
            given = {name: value for name, value in self._given.items() if name != "salt"}
            wanted = layout_of(model).core_options(given | dict(options))
            wanted |= {"window": options.get("window", self._options["window"])}
            wanted |= {} if "identity" in wanted else {"identity": model_identity(model)}
        wanted["policy"] = with_summaries(options.get("policy") or self._given.get("policy"))
        parameters = inspect.signature(tightkv.Cache).parameters
        for name, value in wanted.items():
            theirs = self._options.get(
                name, parameters[name].default if name in parameters else None
            )
            if value != theirs:
                raise ValueError(
                    f"{name} is {value!r:.80}, but the store was made with {theirs!r:.80}; "
                    f"make the ModelStore with the same model and {name}"
                )

    def _change(self, model: PreTrainedModel, weights: Fingerprint) -> str | None:
        """A salt for a model that is not as it was when the store was made; None if it has none."""
        known = self._known
        if weights is not known[0] and weights != known[0]:
            vouched_for = "identity" in self._given and model is not self._model()
            identity = (
                self._options["identity"] if vouched_for else model_identity(model, weights) or None
            )
            known = self._known = weights, "" if identity == self._options["identity"] else identity
        return known[1]

    def _keep(self, rows: Rows, salt: str, whole: bool) -> bool:
        found = False
        for row, sequence in enumerate(rows.sequences):
            tokens = rows.history[row][rows.history[row] != PADDING]
            stored = self.put(tokens, sequence, salt=salt, whole=whole)
            found |= stored > 0
            if self._states is not None and stored == len(tokens) > 0:
                numbers = torch.cat(
                    [x[row].float().flatten() for _, x in sorted(rows.recurrent.items())]
                )
                numbers = torch.nn.functional.pad(numbers, (0, -len(numbers) % (2 * _STATE_WIDTH)))
                state = self._states._cache.sequence()
                state.append(0, *numbers.view(2, -1, 1, _STATE_WIDTH))
                name = _state_name(tokens, salt, whole)
                self._states.put(range(state.length()), state, salt=name, whole=True)
        return found

    def _whole(self, tokens: Tokens, salt: str) -> Rows | None:
        sequence = self.get(tokens, salt=salt, whole=True)
        state = self._state(tokens, salt, whole=True) if sequence.length() else None
        return None if state is None else Rows([sequence], tokens[None], recurrent=state)

    def _longest(self, tokens: Tokens, salt: str) -> tuple[Rows, int]:
        """A hit, and how many tokens have pages: more, if no recurrent state was stored there."""
        sequence = self.get([*tokens, 0], salt=salt)  # The last of ours needs no logits.
        shared = sequence.length()
        for length in range(shared, 0, -PAGE_TOKENS):
            if (state := self._state(tokens[:length], salt, whole=False)) is not None:
                if length < shared:
                    sequence = self.get(tokens[: length + 1], salt=salt)
                if sequence.length() == length:
                    return Rows([sequence], tokens[None, :length], recurrent=state), shared
        return self._from_earlier_layout(tokens, salt), shared

    def _from_earlier_layout(self, tokens: Tokens, salt: str) -> Rows:
        """Older stores hold pages under `earlier_options`. Those are encoded anew."""
        if self._url is None or not (options := earlier_options(self._layout, self._given)):
            return Rows()
        older = ModelStore.__new__(ModelStore)
        older.__setstate__((self._layout, options, self._options | options, *self._arguments[3:]))
        hit, sequence = older._longest(tokens, salt)[0], self._cache.sequence()
        layers = self._layout.stored_with(self._options).attention
        for number, layer in enumerate(self._layout.attention if hit.seen else ()):
            dims = layer.head_dim, layer.value_dim
            k, v = (np.zeros((hit.seen, layer.kv_heads, dim), np.float32) for dim in dims)
            start = max(hit.seen - (layer.window or hit.seen), 0)
            hit.sequences[0].read_range(number, start, k[start:], v[start:])
            k = np.roll(k, layers[number].roll - layer.roll, -1)[..., : layers[number].key_dim]
            sequence.append(number, k, v)
        return replace(hit, sequences=[sequence])

    def _state(self, tokens: Tokens, salt: str, *, whole: bool) -> RecurrentState | None:
        if self._states is None:
            return {}
        shapes = sorted(self._layout.recurrent_shapes.items())
        sizes = [shape.numel() for _, (shape, _) in shapes]
        length = -(-sum(sizes) // (2 * _STATE_WIDTH))
        state = self._states.get(range(length), salt=_state_name(tokens, salt, whole), whole=True)
        if not state.length():
            return None
        numbers = torch.from_numpy(np.ravel(state.read(0, 0)[1:]))[: sum(sizes)].split(sizes)
        return {
            name: part.view(1, *shape).to(dtype)
            for (name, (shape, dtype)), part in zip(shapes, numbers, strict=True)
        }


StoreArgument = ModelStore | str | os.PathLike[str] | None


def given_options(options: Mapping[str, Any], store: StoreArgument) -> dict[str, Any]:
    """What the caller asked for, here or when making the store."""
    return {**store._given, **options} if isinstance(store, ModelStore) else dict(options)


def earlier_options(layout: Layout, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `core_options` in which the stores of earlier releases differ."""
    return windowed_options(layout, given) | doubled_options(layout, given)


def windowed_options(layout: Layout, given: Mapping[str, Any]) -> dict[str, Any]:
    """They kept the windows that hold every position."""
    windows = [layer.window for layer in layout.attention]
    if max(filter(None, windows), default=0) < layout.position_limit:
        return {}
    if any(given.get(name) is not None for name in ("policy", "budget")) or "window" in given:
        return {}
    return {"window": windows}


def doubled_options(layout: Layout, given: Mapping[str, Any]) -> dict[str, Any]:
    """They held a latent in both the keys and the values."""
    if "latent" in given or not any(layer.latent for layer in layout.attention):
        return {}
    return {"latent": False, "head_dim": [layer.head_dim for layer in layout.attention]}


def _state_name(tokens: Tokens, salt: str, whole: bool) -> str:
    return bytes_digest(tokens.astype("<i8").tobytes() + f"{whole} {salt}".encode()).hex()
