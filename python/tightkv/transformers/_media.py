"""Images, sounds, and any other input that token ids do not describe."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from tightkv.transformers._identity import bytes_digest, tensor_digest
from tightkv.transformers._model import placeholder_ids
from tightkv.transformers._tokens import (
    EMBEDDING,
    MEDIA,
    PADDING,
    UNKNOWN,
    Tokens,
    embedding_marks,
    is_id,
)

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")

_TEXT_INPUTS = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position"),
    *("labels", "shift_labels", "logits_to_keep", "num_items_in_batch", "inputs_tensor"),
    *TOKEN_TYPES,
}


def media_in(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value
        for name, value in inputs.items()
        if name not in _TEXT_INPUTS and any(map(torch.is_tensor, tree_leaves(value)))
    }


def mark_media(model: PreTrainedModel, tokens: Tokens, inputs: Mapping[str, Any]) -> None:
    """Replaces the ids that stand for media with marks that no other media would get.

    Where it is not clear which tokens an input affects, all are marked.
    """
    media, types = media_in(inputs), inputs.get("token_type_ids")
    if not media and types is None:
        return
    placeholders = placeholder_ids(model)
    marked = np.isin(tokens, placeholders)
    if types is not None and not (placeholders and np.array_equal(types.bool(), marked)):
        media, marked = media | {"token_type_ids": types}, tokens != PADDING
    if not media:
        return
    if not marked.any():
        marked = tokens != PADDING
    settings = {name: value for name, value in inputs.items() if name.startswith("vision")}
    leaves = tree_leaves([sorted((media | settings).items()), marked.sum(1).tolist()])
    parts = [tensor_digest(x) if torch.is_tensor(x) else repr(x).encode() for x in leaves]
    given = inputs.get("position_ids")
    positions = np.zeros_like(tokens) if given is None else given.numpy()
    for row, places in enumerate(marked):
        own = row, positions[..., row % positions.shape[-2], places].tolist()
        name = int.from_bytes(bytes_digest(b"".join([*parts, repr(own).encode()]))[:7], "little")
        tokens[row, places] = MEDIA - name - tokens[row, places].clip(0)


@torch.no_grad()
def match_inputs(model: PreTrainedModel, tokens: Tokens, history: Tokens) -> None:
    """Gives tokens the form that they have in `history`, where only that differs.

    An id is the same as its embedding, and an image that is now left out is the one cached.
    """
    shared = min(tokens.shape[1], history.shape[1])
    new, old = tokens[:, :shared], history[:, :shared]
    mixed = is_id(new) & (old >= EMBEDDING) | (new >= EMBEDDING) & is_id(old)
    if mixed.any():
        ids, marks = np.minimum(new, old)[mixed], np.maximum(new, old)[mixed]
        mixed[mixed.copy()] = (
            embedding_marks(model.get_input_embeddings()(torch.tensor(ids))) == marks
        )
    np.copyto(new, old, where=mixed | (old == UNKNOWN))
    for row, places in enumerate(np.isin(tokens, placeholder_ids(model))):
        marks = history[row, history[row] <= MEDIA][: places.sum()]
        tokens[row, np.flatnonzero(places)[: len(marks)]] = marks
