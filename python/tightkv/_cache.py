"""A pool of pages, and the settings that its sequences share."""

import os
from collections.abc import Iterable
from collections.abc import Sequence as Listed
from dataclasses import dataclass
from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from tightkv import _convert, _core
from tightkv._options import PolicyArgument, Rope, as_policy
from tightkv._policy_function import FunctionScorer
from tightkv._sequence import Array, Sequence


@dataclass(frozen=True)
class Stats:
    bytes: int
    """Held for live sequences: pages, scales, positions, policy state. Shared pages count once."""
    reserved_bytes: int
    """Address space that the pool has taken to hold them."""
    sequences: int
    """How many are open."""


class Cache:
    """A KV cache for one model. Settings that take a list take one value per layer.

    Args:
        layers: The number of layers that store keys and values.
        kv_heads: The number of KV heads in a layer.
        head_dim: The channels of a key.
        value_dim: The channels of a value; by default `head_dim`.
        latent: Latent attention (MLA). A value is the latent, which is stored once and is a part
            of the key too. So `k` has only the channels beside it, which RoPE turns, and a query
            has `head_dim` channels for those and then `value_dim` for the latent. The latent takes
            the finer of the two formats, and the other channels keep at least 8 bits.
        format: How older tokens are stored: "exact", "int8", "int4", "int3" or "int2".
        value_format: Another format for the values; by default `format`.
        dtype: The type of exact tokens: "float16", "bfloat16" or "float32". Input that overflows
            it is refused.
        recent: At least this many of the newest tokens stay exact, and no policy evicts them.
        sinks: This many first tokens stay exact and visible for good. The default is 4, or 0 on a
            layer with a window.
        window: A query sees this many last tokens, its own included, and the sinks. Older pages
            are freed.
        policy: What scores tokens for eviction: a name, a `Policy` or a function. The default is
            "far_echo", or "keydiff" for tokens that came without queries. A cache that never
            evicts is faster with "keydiff", which tracks nothing.
        budget: The cache evicts by itself, down to this many tokens a head, on average over the
            layers without a window.
        rope: The model's rotary embedding, for the features that move tokens or queries. Keys and
            queries always arrive rotated.
        shift_sinks: With `window` and `rope`, attention places the sinks just before the window,
            so that a stream can go on past the model's trained length.
        threads: By default OpenMP's count, or without OpenMP one for each core.
        max_bytes: A call that would leave `stats().bytes` above it raises `CacheFull`.
        identity: Names the model. Snapshots and prefix stores never mix identities.
        skip_values: Values that get next to no weight are not read, and their page's mean stands
            in. Which ones those are depends a little on the number of threads and on the CPU.
        working_set: Decoding reads only this share of a long context, above 0 and at most 1: the
            pages that the question, and a full pass now and then, have weighed most. Nothing is
            evicted. A call with several tokens reads everything.
        page_folder: Pages outside the working set leave memory for a file in this folder, which is
            made if need be. The file has no name, and ends with the cache. If it is damaged, a
            call that needs it raises `SnapshotError`.
    """

    def __init__(
        self,
        layers: int,
        kv_heads: int | Listed[int],
        head_dim: int | Listed[int],
        *,
        value_dim: int | Listed[int | None] | None = None,
        latent: bool | Listed[bool] = False,
        format: str | Listed[str] = _core.DEFAULT_FORMAT,
        value_format: str | Listed[str | None] | None = None,
        dtype: str = "float16",
        recent: int | Listed[int] = _core.DEFAULT_RECENT,
        sinks: int | Listed[int | None] | None = None,
        window: int | Listed[int | None] | None = None,
        policy: PolicyArgument = None,
        budget: int | None = None,
        rope: Rope | Listed[Rope | None] | None = None,
        shift_sinks: bool = False,
        threads: int | None = None,
        max_bytes: int | None = None,
        identity: str = "",
        skip_values: bool = False,
        working_set: float | None = None,
        page_folder: str | os.PathLike[str] | None = None,
    ) -> None:
        policy = as_policy(policy)
        folder = "" if page_folder is None else _convert.path("page_folder", page_folder)
        self._native = _core.Cache(locals() | {"page_folder": os.fsencode(folder)})
        if policy is not None and policy.function is not None:
            head_dims = _convert.per_layer("head_dim", head_dim, layers)
            value_dims = _convert.per_layer("value_dim", value_dim, layers)
            latents = _convert.per_layer("latent", latent, layers)
            scorer = FunctionScorer(policy.function, head_dims, value_dims, latents)
            self._native.scorer = scorer
            self._native.score_by(scorer)

    def sequence(self) -> Sequence:
        """A new, empty sequence. It may outlive the cache's variable."""
        return Sequence(self._native, self._native.sequence())

    def load(self, path: str | os.PathLike[str]) -> Sequence:
        """A sequence that goes on exactly as the saved one would.

        Raises `SnapshotError` if the file is damaged, or comes from a cache with other settings.
        """
        native, _ = _core.load(self._native, _convert.path("path", path))
        return Sequence(self._native, native)

    def from_bytes(self, data: bytes | bytearray | memoryview) -> Sequence:
        """The same as `load`, from what `Sequence.to_bytes` returned."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"data is a {type(data).__name__}, expected bytes; a file takes load")
        return Sequence(self._native, _core.from_bytes(self._native, np.frombuffer(data, np.uint8)))

    @overload
    def attend(
        self,
        layer: int,
        seqs: Iterable[Sequence],
        q: Array,
        k: Any,
        v: Any,
        lengths: Iterable[int],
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
        seqs: Iterable[Sequence],
        q: Array,
        k: Any,
        v: Any,
        lengths: Iterable[int],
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
        seqs: Iterable[Sequence],
        q: Any,
        k: Any,
        v: Any,
        lengths: Iterable[int],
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
        """`Sequence.attend` for several sequences, with `lengths[i]` tokens each, concatenated."""
        natives = []
        for seq in seqs:
            if not isinstance(seq, Sequence):
                raise TypeError(f"seqs holds a {type(seq).__name__}; pass sequences of this cache")
            natives.append(seq._native)
        counts = [_convert.whole("a length", length, 64) for length in lengths]
        keywords = _convert.attend_keywords(scale, softcap, sink_logits, causal, chunk, threads)
        return self._native.attend(
            _convert.whole("layer", layer),
            natives,
            q,
            k,
            v,
            counts,
            keywords,
            bool(return_lse),
            out,
        )

    def stats(self) -> Stats:
        """The memory that the cache's sequences hold."""
        return Stats(*self._native.stats())
