"""TightCache: the Transformers cache interface over a `Batch`."""

import copy
import operator
import os
from collections.abc import Iterable
from typing import Any, SupportsIndex

import torch
from transformers import Cache, PreTrainedModel

import tightkv
from tightkv._snapshot_settings import saved_keywords
from tightkv.transformers._architectures import changing_rope_type, check_supported
from tightkv.transformers._batch import Batch
from tightkv.transformers._hooks import install_hooks
from tightkv.transformers._layer import TightLayer
from tightkv.transformers._replaying import replaying_policy
from tightkv.transformers._saving import load_batch, save_batch
from tightkv.transformers._store import ModelStore, StoreArgument, full_options, open_store


class TightCache(Cache):
    """A paged, quantized cache for `model.generate` or `model(...)`, as `past_key_values`.

    `options` are the keywords of `tightkv.Cache`. Shapes, windows, `rope`, `dtype` and `identity`
    come from the model unless they are given. The model still works with stock caches afterwards.

    With a `store` (a directory, a Redis URL or a `ModelStore`), `generate` starts from the longest
    stored prefix of its prompt, and stores what is new.
    """

    def __init__(
        self, model: PreTrainedModel, *, store: StoreArgument = None, **options: Any
    ) -> None:
        check_supported(model)
        options = full_options(model, options, store)
        core = store._cache if isinstance(store, ModelStore) else _core_cache(model, options)
        layers = options["layers"]
        self._batch = Batch(
            core,
            model.base_model,
            kv_heads=_per_layer(options["kv_heads"], layers),
            windows=_per_layer(options["window"], layers),
            scores_or_evicts=any(options.get(name) is not None for name in ("policy", "budget")),
            store=open_store(core, store),
        )
        self._identity = options["identity"]
        super().__init__(layers=[TightLayer(self._batch) for _ in range(layers)])
        install_hooks(model)

    @property
    def sequences(self) -> tuple[tightkv.Sequence, ...]:
        """Each row's sequence, without its padding, to read, protect or thin.

        Any call on the model or the cache may replace them, so do not hold on to them.
        """
        self._batch.abandon_pass()
        return tuple(self._batch.sequences)

    def evict(self, keep: float, *, share: str | None = None) -> None:
        """Keeps that fraction of the tokens held in each row; see `tightkv.Sequence.evict`."""
        check_keep(keep)
        self._batch.change_all(lambda _, sequence: sequence.evict(keep, share=share))

    def stats(self) -> tightkv.Stats:
        """The memory held by all rows, and by any forks of this cache."""
        return self._batch.cache.stats()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes all rows and their token ids to one snapshot; see `tightkv.Sequence.save`."""
        if not self._identity:
            raise ValueError(
                "the cache's identity is empty, as it is for a model whose weights are not plain "
                "tensors; pass identity= to name the model and its weights"
            )
        save_batch(self._batch, path)

    @classmethod
    def load(
        cls, model: PreTrainedModel, path: str | os.PathLike[str], **options: Any
    ) -> "TightCache":
        """The cache that was saved, with its settings. Another model raises `SnapshotError`."""
        saved = saved_keywords(path)
        del saved["identity"]
        cache = cls(model, **saved | options)
        load_batch(cache._batch, path)
        return cache

    def fork(self) -> "TightCache":
        """An independent cache that shares this one's pages. `copy.deepcopy` does the same."""
        twin = copy.copy(self)
        twin._batch = self._batch.fork()
        twin.layers = [TightLayer(twin._batch) for _ in self.layers]
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "TightCache":
        return self.fork()

    def __repr__(self) -> str:
        rows, tokens = self._batch.history.shape
        return f"TightCache(rows={rows}, tokens={tokens}, bytes={self.stats().bytes})"

    # The rest is Transformers' interface. The stock methods loop over layers; ours span them.

    @property
    def batch_size(self) -> int:
        return len(self._batch.sequences) or -1

    @property
    def is_initialized(self) -> bool:
        return bool(self._batch.sequences)

    def reset(self) -> None:
        self._batch.select([])

    def crop(self, tokens_to_remove: SupportsIndex) -> None:
        """Takes back the last `-tokens_to_remove` tokens."""
        count = -operator.index(tokens_to_remove)
        if not 0 <= count <= self._batch.seen:
            raise ValueError(
                f"crop got {-count}, expected minus the number of tokens to remove, "
                f"from {-self._batch.seen} to 0"
            )
        self._batch.crop(count)

    def activate_past_recording(self, **kwargs: Any) -> None:
        """From now on, `crop` also undoes what the last pass's tokens scored or evicted."""
        self._batch.drafting = True

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.is_initialized:
            self._batch.select(torch.arange(self.batch_size)[indices].tolist())

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self._batch.select(torch.arange(self.batch_size).repeat_interleave(repeats).tolist())


def check_keep(keep: float) -> None:
    if not 0 < keep <= 1:
        raise ValueError(f"keep is {keep}, expected a fraction in (0, 1]; 0.25 keeps a quarter")


def _per_layer(option: Any, layers: int) -> list[Any]:
    return list(option) if isinstance(option, Iterable) else [option] * layers


def _core_cache(model: PreTrainedModel, options: dict[str, Any]) -> tightkv.Cache:
    if replaying := replaying_policy(options.get("policy")):
        raise ValueError(
            f"policy {replaying.name!r} asks the model to repeat its context, which takes a "
            f"tokenizer; use Context(model, tokenizer, text, policy={replaying.name!r}, keep=...)"
        )
    try:
        return tightkv.Cache(**options)
    except ValueError as error:
        if options["rope"] is not None or "rope" not in str(error):
            raise
        rope_type = changing_rope_type(model)
        reason = f"{rope_type!r} RoPE, which changes with length" if rope_type else "no RoPE"
        raise ValueError(
            f"{error}. None is known for this {model.config.model_type!r} model: it has {reason}"
        ) from None
