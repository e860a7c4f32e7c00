"""One stream of tokens in a cache."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, Literal, NoReturn, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tightkv import _convert, _core
from tightkv._convert import whole

# A NumPy array or a CPU torch tensor of shape [tokens, heads, dim].
Array = TypeVar("Array")


class Sequence:
    """One stream of tokens, made by `Cache.sequence` or `fork`.

    Arrays are `[tokens, heads, dim]`: NumPy arrays or CPU torch tensors, in float32, float16 or
    bfloat16, with any strides. A call that fails changes nothing.
    """

    __slots__ = ("__weakref__", "_cache", "_native")

    def __init__(self, cache: _core.Cache, native: _core.Sequence) -> None:
        self._cache = cache
        self._native = native

    @overload
    def attend(
        self,
        layer: int,
        q: Array,
        k: Any = None,
        v: Any = None,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sink_logits: ArrayLike | None = None,
        return_lse: Literal[False] = False,
        out: Array | None = None,
        causal: bool = True,
        chunk: int | None = None,
        threads: int | None = None,
    ) -> Array: ...

    @overload
    def attend(
        self,
        layer: int,
        q: Array,
        k: Any = None,
        v: Any = None,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sink_logits: ArrayLike | None = None,
        return_lse: Literal[True],
        out: Array | None = None,
        causal: bool = True,
        chunk: int | None = None,
        threads: int | None = None,
    ) -> tuple[Array, Array]: ...

    def attend(
        self,
        layer: int,
        q: Any,
        k: Any = None,
        v: Any = None,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sink_logits: ArrayLike | None = None,
        return_lse: bool = False,
        out: Any = None,
        causal: bool = True,
        chunk: int | None = None,
        threads: int | None = None,
    ) -> Any:
        """Stores `k` and `v`, and attends causally. The output has the kind and type of `q`.

        The call's own tokens are attended before any of them is compressed or evicted. Without `k`
        and `v`, the queries belong to the last tokens appended, and nothing changes; that is
        refused if their window has been freed.

        `scale` defaults to `head_dim ** -0.5`. `softcap` turns a scaled logit z into
        `softcap * tanh(z / softcap)`. `sink_logits`, one per query head, join the softmax and have
        no value. `return_lse` adds the log-sum-exp, as float32 `[tokens, heads]`.

        With `causal=False`, the call's own tokens all see each other, as an image's do. With
        `chunk`, a query sees only its own chunk of so many positions, counted from 0. `threads`
        replaces the cache's count for this call.
        """
        keywords = _convert.attend_keywords(scale, softcap, sink_logits, causal, chunk, threads)
        return self._native.attend(
            self._cache, whole("layer", layer), q, k, v, keywords, bool(return_lse), out
        )

    def append(self, layer: int, k: Any, v: Any) -> None:
        """Stores `k` and `v`. Layers may be filled in any order."""
        self._native.append(whole("layer", layer), k, v)

    def length(self, layer: int = 0) -> int:
        """Tokens seen, kept or not: the next position."""
        return self._native.length(whole("layer", layer))

    def read(
        self, layer: int, head: int
    ) -> tuple[NDArray[np.int64], NDArray[np.float32], NDArray[np.float32]]:
        """The positions, keys and values that the newest token can see, oldest first."""
        return self._native.read(self._cache, whole("layer", layer), whole("head", head))

    def read_range(self, layer: int, start: int, k: Any = None, v: Any = None) -> None:
        """Fills `k`, `v` or both, `[tokens, kv_heads, dim]`, from position `start` on.

        Every head must hold those positions. Numbers are clamped to the range of the array's type.
        """
        self._native.read_range(whole("layer", layer), whole("start", start, 64), k, v)

    def fork(self) -> Sequence:
        """An independent sequence that shares this one's pages."""
        return Sequence(self._cache, self._native.fork())

    def truncate(self, length: int) -> None:
        """Cuts every longer layer to `length`.

        A layer with a window can go back 64 tokens from the greatest length that it has had, and
        may refuse to go further. Evicted tokens stay evicted, and compressed ones stay compressed.
        """
        self._native.truncate(whole("length", length, 64))

    def rollback(self, n: int) -> None:
        """Truncates to `n` tokens below the longest layer."""
        self._native.rollback(whole("n", n, 64))

    def remove(self, start: int, stop: int, *, close_gap: bool = False) -> None:
        """Drops positions `start` to `stop - 1` in every layer and head, evicted or not.

        With `close_gap`, later tokens move down as if they had been stored at their new positions,
        and `length()` falls. That needs `rope` on every layer, if only `Rope.none()`.
        """
        self._native.remove(whole("start", start, 64), whole("stop", stop, 64), bool(close_gap))

    def retain(self, layer: int, head: int, positions: ArrayLike) -> None:
        """Keeps only these positions in one head, whatever `sinks` and `recent` say."""
        self._native.retain(
            whole("layer", layer), whole("head", head), _convert.positions(positions)
        )

    def evict(
        self,
        keep: float,
        *,
        share: str | None = None,
        scores: Iterable[Iterable[ArrayLike] | None] | None = None,
    ) -> None:
        """Keeps that fraction of the tokens held, and frees the rest.

        `share` says who competes for the places: each "head" alone, a "layer", the whole "model",
        or heads alone with more for earlier layers, "pyramid". `scores[layer][head]`, with a score
        for each position that `read` returns, replaces the policy's; higher scores stay. Layers
        with a window are left alone, and their scores may be None.
        """
        arrays = None
        if scores is not None:
            arrays = [
                [] if heads is None else [_convert.reals("scores[layer][head]", h) for h in heads]
                for heads in scores
            ]
        share = None if share is None else _convert.text("share", share)
        self._native.evict(_convert.real("keep", keep), share, arrays)

    def protect(self, positions: ArrayLike) -> None:
        """Sets the positions, present or future, that neither `evict` nor a budget drops."""
        self._native.protect(_convert.positions(positions))

    def scores(self, layer: int, head: int) -> NDArray[np.float32]:
        """The policy's score for each position that `read` returns. Higher scores stay."""
        return self._native.scores(whole("layer", layer), whole("head", head))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a snapshot for `Cache.load`. A crash or a full disk leaves the old file whole."""
        _core.save(self._native, _convert.path("path", path), b"")

    def to_bytes(self) -> bytes:
        """What `save` would write."""
        return _core.to_bytes(self._native)

    def close(self) -> None:
        """Frees the sequence. So do garbage collection and the end of a `with` block."""
        self._native.close()

    def __enter__(self) -> Sequence:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Sequence cannot be copied or pickled; call fork() for a copy")
