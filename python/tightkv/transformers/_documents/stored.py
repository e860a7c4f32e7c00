"""Where a store has a document."""

from typing import Any

import numpy as np
from transformers import PreTrainedModel

from tightkv._options import PolicyArgument
from tightkv.transformers._batch import batch_of
from tightkv.transformers._cache import TightCache
from tightkv.transformers._documents.replaying import Replaying
from tightkv.transformers._layout import per_layer
from tightkv.transformers._lengths import rope_stage
from tightkv.transformers._probe import layout_of
from tightkv.transformers._reuse import take_whole
from tightkv.transformers._store import StoreArgument, doubled_options, windowed_options


def salt_of(model: PreTrainedModel, length: int, keep: float, replaying: Replaying | None) -> str:
    """What a cache's settings do not say of a document. Stores' keys depend on this very text."""
    salt = f"keep={float(keep)} kvzip={replaying is not None}"
    if replaying and replaying.share != "model":
        salt += f" share={replaying.share}"
    stage = rope_stage(model.config, length)
    return salt + (f" rope={stage}" if stage else "")


def older_entry(
    model: PreTrainedModel,
    store: StoreArgument,
    options: dict[str, Any],
    asked: PolicyArgument,
    tokens: list[int],
    salt: str,
) -> TightCache | None:
    """The document, if an earlier release has stored it whole under other settings."""
    layout = layout_of(model)
    settings: dict[str, Any]
    if asked == "kvzip":
        settings = {"policy": None}
    elif asked is None and options.get("policy") is not None:
        ropes = per_layer(layout.core_options(options), "rope")
        settings = {"policy": "keydiff" if None in ropes else "echo"}
    else:
        settings = windowed_options(layout, options) if layout.rope_changes else {}
    doubled, history = doubled_options(layout, options), np.array([tokens])
    for older in filter(None, [settings | doubled, doubled if settings else {}]):
        cache = TightCache(model, store=store, **options | older)
        with batch_of(cache).reading(history):
            if take_whole(model.base_model, cache, history, salt):
                return cache
    return None
