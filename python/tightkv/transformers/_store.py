"""What the `store` argument of TightCache and Context may be."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedModel

import tightkv
from tightkv._prefix_store import DEFAULT_MAX_BYTES, DEFAULT_TIMEOUT
from tightkv.transformers._architectures import cache_options, check_supported
from tightkv.transformers._identity import model_identity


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
        check_supported(model)
        self._given = options
        self._options = full_options(model, options, None)
        super().__init__(tightkv.Cache(**self._options), url, max_bytes=max_bytes, timeout=timeout)


StoreArgument = ModelStore | str | os.PathLike[str] | None


def given_options(options: Mapping[str, Any], store: StoreArgument) -> dict[str, Any]:
    """What the caller asked for, here or when making the store."""
    return {**store._given, **options} if isinstance(store, ModelStore) else dict(options)


def full_options(
    model: PreTrainedModel, options: Mapping[str, Any], store: StoreArgument
) -> dict[str, Any]:
    """The keywords for `tightkv.Cache`, with the model's identity unless one is given."""
    full = cache_options(model, given_options(options, store))
    if "identity" not in full:
        full["identity"] = model_identity(model)
    if isinstance(store, ModelStore):
        _check_same(full, store._options)
    elif isinstance(store, tightkv.PrefixStore):
        raise TypeError(
            "store is a plain PrefixStore; pass ModelStore(model), a directory or a URL"
        )
    return full


def open_store(cache: tightkv.Cache, store: StoreArgument) -> tightkv.PrefixStore | None:
    if store is None or isinstance(store, ModelStore):
        return store
    return tightkv.PrefixStore(cache, store)


def _check_same(options: Mapping[str, Any], stored: Mapping[str, Any]) -> None:
    parameters = inspect.signature(tightkv.Cache).parameters
    for name, value in options.items():
        theirs = stored.get(name, parameters[name].default if name in parameters else None)
        if value != theirs:
            raise ValueError(
                f"{name} is {value!r:.80}, but the store was made with {theirs!r:.80}; "
                f"make the ModelStore with the same model and {name}"
            )
