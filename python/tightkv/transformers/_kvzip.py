"""KVzip (Kim et al., 2025): a token matters if the model looks at it to repeat the context.

The model is made to repeat each chunk of its context, and a key of that chunk scores the largest
weight that any query of its group gives it. The paper normalises the weights over the chunk and
the replay; here they are the model's own, over everything that the query sees.
"""

from functools import partial

import numpy as np
import numpy.typing as npt
import torch
from transformers import PreTrainedModel

import tightkv
from tightkv.transformers._architectures import position_limit
from tightkv.transformers._cache import TightCache
from tightkv.transformers._chat import ChatFormat
from tightkv.transformers._forward_pass import AttentionCall
from tightkv.transformers._layer import batch_of
from tightkv.transformers._prefill import Progress, prefill

_LONGEST_CHUNK = 1024
_SHORTEST_CHUNK = 64
_CUE = 8  # Tokens before a chunk that are repeated too, so that the model finds its place.
_INSTRUCTION = "Repeat the text above word for word."

# [layer][head][token held]; None for a layer with a window.
Scores = list[list[npt.NDArray[np.float32]] | None]


def kvzip_scores(
    model: PreTrainedModel, chat: ChatFormat, cache: TightCache, progress: Progress | None = None
) -> Scores:
    """Scores a cache of one row from which nothing has been evicted, and leaves it as it was."""
    batch = batch_of(cache)
    tokens: list[int] = batch.history[0].tolist()
    request = chat.question(_INSTRUCTION)
    # Replays stay within the trained length where they can: past it, attention turns to noise.
    room = position_limit(model) - len(tokens) - len(request) - _CUE
    chunk_size = min(_LONGEST_CHUNK, max(_SHORTEST_CHUNK, room))

    scores = [
        torch.zeros(heads, len(tokens)) if window is None else None
        for heads, window in zip(batch.kv_heads, batch.windows, strict=True)
    ]
    for start in range(0, len(tokens), chunk_size):
        end = min(start + chunk_size, len(tokens))
        replay = cache.fork()
        batch_of(replay).observer = partial(_score_chunk, scores, slice(start, end))
        prefill(model, replay, request + tokens[max(0, start - _CUE) : end])
        if progress is not None:
            progress(end, len(tokens))
    return [None if layer is None else list(layer.numpy()) for layer in scores]


def _score_chunk(
    scores: list[torch.Tensor | None],
    chunk: slice,
    call: AttentionCall,
    sequences: list[tightkv.Sequence],
) -> None:
    layer_scores = scores[call.layer]  # [KV heads, tokens]
    if layer_scores is None:
        return
    (sequence,) = sequences
    queries = call.queries[0].transpose(0, 1)  # [tokens, heads, dim]
    _, log_sums = sequence.attend(
        call.layer,
        queries,
        scale=call.scale,
        softcap=call.softcap,
        sink_logits=call.sink_logits,
        return_lse=True,
    )
    group = queries.shape[1] // len(layer_scores)
    for head, best in enumerate(layer_scores[:, chunk]):
        members = slice(head * group, (head + 1) * group)
        keys = torch.from_numpy(sequence.read(call.layer, head)[1][chunk])
        logits = queries[:, members].float() @ keys.T * (call.scale or keys.shape[1] ** -0.5)
        if call.softcap is not None:
            logits = call.softcap * torch.tanh(logits / call.softcap)
        weights = (logits - log_sums[:, members, None]).amax(dim=(0, 1)).exp()
        torch.maximum(best, weights, out=best)
