"""`TightCache.evict` for one row, with or without a policy."""

from collections.abc import Callable

import numpy as np
import numpy.typing as npt
from transformers import Cache

import tightkv
from tightkv._core import DEFAULT_RECENT
from tightkv.transformers._batch import Batch, batch_of
from tightkv.transformers._policies import DEFAULT_POLICY, safe_keep
from tightkv.transformers._prefill import prefill
from tightkv.transformers._tokens import PADDING, Tokens

# [layer][head][token held]; None for a layer with a window.
Scores = list[list[npt.NDArray[np.float32]] | None]


def evict_row(
    batch: Batch,
    sequence: tightkv.Sequence,
    history: Tokens,
    keep: float,
    share: str | None,
    make_cache: Callable[..., Cache],
) -> None:
    """A cache without a policy has kept no scores, so another reads the tokens again for them.

    Where that cannot be, the newest tokens stay, which is the best that keys alone allow.
    """
    keep = safe_keep(keep, sequence.length(), batch.options.get("recent", DEFAULT_RECENT)) or 1
    if keep == 1 or batch.options.get("policy") is not None:
        sequence.evict(keep, share=share)
        return
    tokens, scores = history[history != PADDING], _ages(batch, sequence)
    held = [len(head) for layer in scores if layer is not None for head in layer]
    # Reading again takes memory, and doing so at every eviction would take quadratic time.
    is_whole = bool(held) and min(held) == len(tokens) and (tokens >= 0).all()
    if is_whole and batch.model is not None and batch.options.get("max_bytes") is None:
        options = batch.options | {"policy": tightkv.Policy(DEFAULT_POLICY, summaries=0)}
        reader = make_cache(batch.model, **options)
        prefill(batch.model, reader, tokens.tolist())
        scores, share = policy_scores(batch_of(reader)), share or "model"
    sequence.evict(keep, share=share or "head", scores=scores)


def policy_scores(batch: Batch) -> Scores:
    """Those of the only row."""
    (sequence,) = batch.rows.sequences
    return _each_lane(batch, sequence.scores)


def _ages(batch: Batch, sequence: tightkv.Sequence) -> Scores:
    def newest_last(layer: int, head: int) -> npt.NDArray[np.float32]:
        return np.arange(-len(sequence.read(layer, head)[0]), 0, dtype=np.float32)

    return _each_lane(batch, newest_last)


def _each_lane(batch: Batch, score: Callable[[int, int], npt.NDArray[np.float32]]) -> Scores:
    return [
        None if window else [score(layer, head) for head in range(heads)]
        for layer, (heads, window) in enumerate(zip(batch.kv_heads, batch.windows, strict=True))
    ]
