"""Reads a text once for all the settings that differ only in the fractions kept and read."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import numpy.typing as npt
from transformers import PreTrainedModel

import tightkv
from tightkv._measure.quality.setting import Setting
from tightkv.transformers import TightCache
from tightkv.transformers._batch import batch_of
from tightkv.transformers._documents.chat import ChatFormat
from tightkv.transformers._documents.kvzip import kvzip_scores

# [layer][head][token held]; empty for a layer with a window.
Positions = list[list[npt.NDArray[np.int64]]]


def compressed(
    model: PreTrainedModel,
    chat: ChatFormat,
    settings: Sequence[Setting],
    read: Callable[[TightCache], None],
) -> Iterator[tuple[Setting, TightCache]]:
    """A cache for each setting, filled by `read` and evicted as told, however short it is.

    Families come in the order of their first members.
    """
    families = list(dict.fromkeys(setting.family for setting in settings))
    ordered = sorted(settings, key=lambda setting: families.index(setting.family))
    for _, members in itertools.groupby(ordered, key=lambda setting: setting.family):
        family = list(members)
        whole = TightCache(model, **family[0].cache_keywords())
        read(whole)
        replaying = family[0].replaying
        scores = kvzip_scores(model, chat, whole) if replaying else None
        for setting in family:
            cache = whole.fork()
            if setting.keep < 1:
                share = replaying.share if replaying else None
                cache.sequences[0].evict(setting.keep, share=share, scores=scores)
            yield setting, cache if setting.working_set == 1 else _reading(model, cache, setting)


def _reading(model: PreTrainedModel, cache: TightCache, setting: Setting) -> TightCache:
    """The same tokens, under the setting's working set."""
    copy = TightCache(model, **setting.cache_keywords(), working_set=setting.working_set)
    rows, batch = batch_of(cache).rows, batch_of(copy)
    sequences = [batch.core.from_bytes(sequence.to_bytes()) for sequence in rows.sequences]
    batch.start_from(replace(rows, sequences=sequences))
    return copy


def own_bytes(cache: TightCache) -> int:
    """What `stats().bytes` would be if the cache had no forks."""
    batch = batch_of(cache)
    alone = tightkv.Cache(**batch.options)
    with alone.from_bytes(batch.rows.sequences[0].to_bytes()):
        return alone.stats().bytes


def held_positions(cache: TightCache) -> Positions:
    (sequence,), batch = cache.sequences, batch_of(cache)
    return [
        [sequence.read(layer, head)[0] for head in range(0 if window else heads)]
        for layer, (heads, window) in enumerate(zip(batch.kv_heads, batch.windows, strict=True))
    ]
