"""Feeds tokens to a model for the sake of its cache alone."""

from collections.abc import Callable

import torch
from transformers import Cache, PreTrainedModel

from tightkv.transformers._keyword import passing

# Called with the tokens done so far and their total.
Progress = Callable[[int, int], None]

# Enough tokens for efficient matrix products, and few enough to keep activations small.
CHUNK = 512


@torch.no_grad()
def prefill(
    model: PreTrainedModel, cache: Cache, tokens: list[int], progress: Progress | None = None
) -> None:
    """Runs the model without its output layer, so no logits are computed."""
    for start in range(0, len(tokens), CHUNK):
        chunk = tokens[start : start + CHUNK]
        model.base_model(input_ids=torch.tensor([chunk]), use_cache=True, **passing(cache))
        if progress is not None:
            progress(start + len(chunk), len(tokens))
