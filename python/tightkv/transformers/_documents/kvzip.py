"""KVzip (Kim et al., 2025): a token matters if the model looks at it to repeat the context.

The model is made to repeat each chunk of its context. As in KVzip+ (arXiv 2601.07891), a key
of that chunk scores the most that it adds to any hidden state, relative to that state's size. The
papers normalise attention over the chunk and the replay; here it is the model's own, over all that
the query sees. Also unlike them, a token stays if the first reading scored it high.
"""

from functools import partial

import numpy as np
import numpy.typing as npt
import torch
from transformers import PreTrainedModel

from tightkv.transformers._attention import AttentionCall, logits
from tightkv.transformers._batch import Batch, batch_of
from tightkv.transformers._cache import TightCache
from tightkv.transformers._documents.chat import ChatFormat
from tightkv.transformers._model import position_limit
from tightkv.transformers._prefill import Progress, prefill

_BLOCK = 1024  # Tokens whose keys are held in float32 at once, and the longest chunk.
_SHORTEST_CHUNK = 64
_CUE = 8  # Tokens before a chunk that are repeated too, so that the model finds its place.
_INSTRUCTION = "Repeat the text above word for word."

_COMMON_QUANTILE = 0.85  # Two kinds of score are put on one scale by agreeing at this quantile.

_OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "dense")

_Array = npt.NDArray[np.float32]
Scores = list[list[_Array] | None]  # [layer][head][token]; None for a layer with a window.


def kvzip_scores(
    model: PreTrainedModel, chat: ChatFormat, cache: TightCache, progress: Progress | None = None
) -> Scores:
    """Scores a cache of one row from which nothing has been evicted, and leaves it as it was."""
    scores = replay_scores(model, chat, cache, progress)
    if scores:
        (row,) = cache.sequences
        first = {
            layer: np.stack([row.scores(layer, head) for head in range(len(best))])
            for layer, best in scores.items()
        }
        scores, first = _on_common_scale(scores), _on_common_scale(first)
        scores = {layer: np.maximum(best, first[layer]) for layer, best in scores.items()}
    return [
        list(scores[layer]) if layer in scores else None
        for layer in range(len(batch_of(cache).windows))
    ]


def replay_scores(
    model: PreTrainedModel, chat: ChatFormat, cache: TightCache, progress: Progress | None = None
) -> dict[int, _Array]:
    """[KV heads, tokens] for each layer without a window."""
    batch = batch_of(cache)
    tokens: list[int] = batch.rows.history[0].tolist()
    request = chat.question(_INSTRUCTION)
    # Replays stay within the trained length where they can: past it, attention turns to noise.
    room = position_limit(model) - len(tokens) - len(request) - _CUE
    chunk_size = min(_BLOCK, max(_SHORTEST_CHUNK, room))

    replay = _Replay(batch, len(tokens))
    block_size = _BLOCK // chunk_size * chunk_size
    for start in range(0, len(tokens), chunk_size):
        if start % block_size == 0:
            replay.read_block(slice(start, start + block_size))
        end, fork = min(start + chunk_size, len(tokens)), cache.fork()
        repeated = request + tokens[max(0, start - _CUE) : end]
        with batch_of(fork).calling(observer=replay.note_call):
            prefill(model, fork, repeated, on_hidden_states=partial(replay.score, start, end))
        if progress is not None:
            progress(end, len(tokens))

    return {layer: best.numpy() for layer, best in replay.scores.items()}


def _on_common_scale(scores: dict[int, _Array]) -> dict[int, _Array]:
    everything = np.concatenate([layer.ravel() for layer in scores.values()])
    unit = max(float(np.quantile(everything, _COMMON_QUANTILE)), 1e-30)
    return {layer: own / unit for layer, own in scores.items()}


class _Replay:
    """The scores so far, [KV heads, tokens] for each layer without a window."""

    def __init__(self, batch: Batch, tokens: int) -> None:
        self.scores = {
            layer: torch.zeros(heads, tokens)
            for layer, heads in enumerate(batch.kv_heads)
            if batch.windows[layer] is None
        }
        self._batch = batch
        self._calls: list[tuple[AttentionCall, torch.Tensor]] = []
        self._block_start = 0
        self._block: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._grams: dict[int, torch.Tensor] = {}

    def read_block(self, positions: slice) -> None:
        """Takes the keys and values, [tokens, KV heads, dim], of the chunks to come."""
        (sequence,) = self._batch.rows.sequences
        self._block_start = positions.start
        for layer, best in self.scores.items():
            heads, tokens = best[:, positions].shape
            shape = self._batch.layout.attention[layer]
            keys, values = (torch.empty(tokens, heads, x) for x in (shape.key_dim, shape.value_dim))
            sequence.read_range(layer, positions.start, keys, values)
            self._block[layer] = shape.whole_keys(keys, values), values

    def note_call(self, call: AttentionCall, log_sums: torch.Tensor) -> None:
        if call.layer in self.scores:
            self._calls.append((call, log_sums))

    @torch.no_grad()
    def score(self, start: int, end: int, hidden_states: tuple[torch.Tensor, ...]) -> None:
        """Raises the scores of the tokens from `start` to `end` by the pass just made."""
        own = slice(start - self._block_start, end - self._block_start)
        for call, log_sums in self._calls:
            keys, values = (side[own].transpose(0, 1) for side in self._block[call.layer])
            states = hidden_states[self._batch.layout.attention[call.layer].index]
            sizes = states.float().movedim(-2, 0).flatten(1).norm(dim=1).clamp_min(1e-30)
            shifts = (log_sums.T + sizes.log()).unflatten(0, (len(keys), -1))
            queries = call.queries[0].unflatten(0, (len(keys), -1))
            grams = self._gram(call).unflatten(0, (len(keys), -1))
            for head, best in enumerate(self.scores[call.layer][:, start:end]):
                weights = logits(call, queries[head], keys[head, None]) - shifts[head, ..., None]
                added = ((values[head] @ grams[head]) * values[head]).sum(-1).clamp_min(0).sqrt()
                torch.maximum(best, (weights.amax(1).exp() * added).amax(0), out=best)
        self._calls = []

    def _gram(self, call: AttentionCall) -> torch.Tensor:
        """[heads, dim, dim]: gives a value's squared length after the output projection.

        That is taken to keep lengths, unless it is a plain matrix that takes the values as stored.
        """
        if id(call.module) not in self._grams:
            heads, dim = call.queries.shape[1], call.values.shape[-1]
            parts = torch.eye(dim).expand(heads, -1, -1)
            for name in _OUTPUT_PROJECTIONS:
                linear = getattr(call.module, name, None)
                is_plain = type(linear) is torch.nn.Linear and linear.weight.is_cpu
                if is_plain and linear is not None and linear.in_features == heads * dim:
                    parts = linear.weight.float().T.unflatten(0, (heads, dim))
            self._grams[id(call.module)] = parts @ parts.mT
        return self._grams[id(call.module)]
