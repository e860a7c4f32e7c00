"""Feeds tokens to a model for the sake of its cache alone."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import Cache, PreTrainedModel

from tightkv._core import PAGE_TOKENS
from tightkv.transformers._batch import batch_of, find_batch
from tightkv.transformers._keyword import passing
from tightkv.transformers._lengths import rope_stage
from tightkv.transformers._model import input_names
from tightkv.transformers._rows import longest_start
from tightkv.transformers._tokens import (
    MEDIA,
    PADDING,
    Tokens,
    can_read_again,
    counted_positions,
    ids_of,
)

# Called with the tokens done so far and their total.
Progress = Callable[[int, int], None]

# Enough tokens for efficient matrix products, and few enough to keep activations small.
CHUNK = 512


@dataclass(frozen=True)
class Prompt:
    """A whole input, of which a cache may already hold the start."""

    tokens: Tokens
    ids: torch.Tensor | None = None  # Where the tokens have marks in their place.
    per_token: dict[str, torch.Tensor] = field(default_factory=dict)  # Positions, token types.
    media: dict[str, Any] = field(default_factory=dict)  # For the first pass.

    def __len__(self) -> int:
        return int(self.tokens.shape[1])


def prefill(
    model: PreTrainedModel,
    cache: Cache,
    tokens: list[int],
    progress: Progress | None = None,
    on_hidden_states: Callable[[tuple[torch.Tensor, ...]], None] | None = None,
) -> None:
    """Adds `tokens` to any cache of one row, without the output layer.

    `on_hidden_states` is given each layer's input, after every pass.
    """
    batch, seen = find_batch(cache), cache.get_seq_length()
    past, offsets = np.zeros((1, seen), np.int64), np.zeros(1, np.int64)
    if batch is not None and seen:
        past, offsets = batch.rows.history, batch.rows.offsets
    prompt = text_prompt(model, np.hstack([past, np.array([tokens], np.int64)]), offsets)
    for stop in stops(cache, prompt, len(prompt), CHUNK):
        if on_hidden_states is None:
            feed(model.base_model, cache, prompt, stop)
        else:
            output = feed(model.base_model, cache, prompt, stop, output_hidden_states=True)
            on_hidden_states(output.hidden_states)
        if progress is not None:
            progress(stop - seen, len(tokens))


@torch.no_grad()
def feed(model: torch.nn.Module, cache: Cache, prompt: Prompt, stop: int, **options: Any) -> Any:
    """One pass, from where the cache ends."""
    start, real = cache.get_seq_length(), prompt.tokens[:, :stop] != PADDING
    ids = torch.from_numpy(ids_of(prompt.tokens)) if prompt.ids is None else prompt.ids
    inputs: dict[str, Any] = {"input_ids": ids, **prompt.per_token}
    inputs = {name: tensor[..., start:stop] for name, tensor in inputs.items()}
    if not real.all():
        inputs["attention_mask"] = torch.from_numpy(real).long()
    if "logits_to_keep" in input_names(model):
        inputs["logits_to_keep"] = 1
    media = {} if start else prompt.media
    return model(**inputs, **media, **options, use_cache=True, **passing(cache))


def stops(
    cache: Cache, prompt: Prompt, end: int, chunk: int, more: Iterable[int] = ()
) -> list[int]:
    """Where the passes up to `end` may end. There may be none short of the prompt's own end."""
    batch, start = find_batch(cache), cache.get_seq_length()
    wanted, least = {*range(start + chunk, end, chunk), *more, end}, 0
    if batch is not None:
        # The first pass must get the whole prompt's RoPE, and all media. A recurrent layer passes
        # over padding only if other tokens follow in the same pass.
        media = np.flatnonzero((prompt.tokens <= MEDIA).any(0)) + 1
        padding = np.flatnonzero((prompt.tokens == PADDING).any(0)) + 2
        padding = padding if batch.layout.recurrent_shapes else padding[:0]
        stage = rope_stage(batch.model.config, len(prompt))
        wanted, least = {*wanted, stage}, max(stage, *media[-1:], *padding[-1:], 0)
        if batch.layout.one_by_one:
            first = start or min((x for x in more if x > end - PAGE_TOKENS), default=end)
            wanted = set(range(first, end + 1))
    return sorted(x for x in wanted if x > start and min(least, len(prompt)) <= x <= end)


def go_back(cache: Cache, columns: int) -> None:
    """To the first `columns`. What neither the rows nor a checkpoint can give is read again."""
    batch = batch_of(cache)
    present, history = batch.rows, batch.rows.history[:, :columns]
    candidates = [present, *batch.state.checkpoints]
    if (before := batch.state.before_draft) is not None and before.seen <= columns:
        # Scoring and eviction cannot be undone, so rejected drafts must never have arrived.
        avoids_present = batch.scores_or_evicts and can_read_again(history[:, before.seen :])
        candidates = [before] if avoids_present else [present, before]
    start = longest_start(history, candidates, present)
    if not can_read_again(history[:, start.seen :]):
        raise ValueError(
            f"going back to {columns} tokens takes reading those from {start.seen} on again, but "
            "some came from images or embeddings; fork() the cache at that point beforehand, or "
            "give generate() the shorter input"
        )
    offsets = start.offsets if (present.history <= MEDIA).any() else present.offsets
    batch.change(rows=start)
    if start.seen < columns:
        prompt = text_prompt(batch.model, history, offsets)
        for stop in stops(cache, prompt, columns, CHUNK):
            feed(batch.model.base_model, cache, prompt, stop)


def text_prompt(model: PreTrainedModel, tokens: Tokens, offsets: Any = 0) -> Prompt:
    positions = {"position_ids": counted_positions(tokens, offsets)}
    return Prompt(tokens, per_token=positions if "position_ids" in input_names(model) else {})
