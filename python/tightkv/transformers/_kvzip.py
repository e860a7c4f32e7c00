"""KVzip (Kim et al., 2025): a token matters if the model looks at it to repeat the context.

The model is made to repeat each chunk of its context, and a key of that chunk scores the largest
weight that any query of its group gives it. The paper normalises the weights over the chunk and
the replay; here they are the model's own, over everything that the query sees. Also unlike the
paper, heads are partly levelled before they compete.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt
import torch
from transformers import PreTrainedModel

from tightkv.transformers._attention import AttentionCall, logits
from tightkv.transformers._batch import batch_of
from tightkv.transformers._chat import ChatFormat
from tightkv.transformers._model import position_limit
from tightkv.transformers._prefill import Progress, prefill

if TYPE_CHECKING:
    from tightkv.transformers._cache import TightCache

_BLOCK = 1024  # Tokens whose keys are held in float32 at once, and the longest chunk.
_SHORTEST_CHUNK = 64
_CUE = 8  # Tokens before a chunk that are repeated too, so that the model finds its place.
_INSTRUCTION = "Repeat the text above word for word."

# A head's scores are divided by this power of their mean. At 0, heads that copy take nearly every
# place, and those that spread their attention starve in a long context. At 1, heads are treated
# almost alike. Recall is flat from 0.6 to 0.8.
_LEVELLING = 0.6

# [layer][head][token held]; None for a layer with a window.
Scores = list[list[npt.NDArray[np.float32]] | None]


def kvzip_scores(
    model: PreTrainedModel, chat: ChatFormat, cache: TightCache, progress: Progress | None = None
) -> Scores:
    """Scores a cache of one row from which nothing has been evicted, and leaves it as it was."""
    batch = batch_of(cache)
    tokens: list[int] = batch.rows.history[0].tolist()
    request = chat.question(_INSTRUCTION)
    # Replays stay within the trained length where they can: past it, attention turns to noise.
    room = position_limit(model) - len(tokens) - len(request) - _CUE
    chunk_size = min(_BLOCK, max(_SHORTEST_CHUNK, room))

    scores = {
        layer: torch.zeros(heads, len(tokens))
        for layer, heads in enumerate(batch.kv_heads)
        if batch.windows[layer] is None
    }
    block_size = _BLOCK // chunk_size * chunk_size
    for start in range(0, len(tokens), chunk_size):
        if start % block_size == 0:
            block = _read_keys(cache, scores, slice(start, start + block_size))
        offset, end = start % block_size, min(start + chunk_size, len(tokens))
        replay = cache.fork()
        batch_of(replay).observer = partial(
            _raise_scores,
            {layer: keys[:, offset : offset + chunk_size] for layer, keys in block.items()},
            {layer: best[:, start:end] for layer, best in scores.items()},
        )
        prefill(model, replay, request + tokens[max(0, start - _CUE) : end])
        if progress is not None:
            progress(end, len(tokens))
    for best in scores.values():
        best /= best.mean(dim=1, keepdim=True).clamp_min(1e-30) ** _LEVELLING
    return [
        list(scores[layer].numpy()) if layer in scores else None
        for layer in range(len(batch.windows))
    ]


def _read_keys(
    cache: TightCache, layers: Iterable[int], positions: slice
) -> dict[int, torch.Tensor]:
    """[KV heads, tokens, dim] for each layer."""
    (sequence,), heads = cache.sequences, batch_of(cache).kv_heads
    return {
        layer: torch.from_numpy(
            np.stack([sequence.read(layer, head)[1][positions] for head in range(heads[layer])])
        )
        for layer in layers
    }


def _raise_scores(
    keys: dict[int, torch.Tensor],
    scores: dict[int, torch.Tensor],
    call: AttentionCall,
    log_sums: torch.Tensor,
) -> None:
    """Raises each key's score to the largest weight that this call gave it."""
    if call.layer not in keys:
        return
    group = call.queries.shape[1] // len(keys[call.layer])
    heads = zip(call.queries[0].split(group), log_sums.T.split(group), strict=True)
    for (queries, sums), own, best in zip(heads, keys[call.layer], scores[call.layer], strict=True):
        weights = (logits(call, queries, own[None]) - sums[..., None]).amax(dim=(0, 1)).exp()
        torch.maximum(best, weights, out=best)
