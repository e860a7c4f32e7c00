"""The record of what a cache has been fed, and the checks of new input against it.

Transformers trusts the caller to keep the input and the cache in step, and gives wrong tokens
when they are not. These checks run before anything is stored.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from tightkv.transformers._identity import tensor_digest
from tightkv.transformers._model import check_on_cpu

# [rows, columns]: a token id, or one of the marks below.
Tokens = npt.NDArray[np.int64]
PADDING = -1
UNKNOWN = -2  # It comes from a file that does not say what it was.
MEDIA = -3  # This and lower: it depends on an image or the like, and the mark is a hash of that.
EMBEDDING = 1 << 60  # This and higher: it came as `inputs_embeds`, and the mark is a hash of them.

Counts = npt.NDArray[np.int64]  # One for each row.


def is_id(tokens: Tokens) -> npt.NDArray[np.bool_]:
    return (tokens >= 0) & (tokens < EMBEDDING)


def ids_of(tokens: Tokens) -> Tokens:
    """With 0 for each mark."""
    return np.where(is_id(tokens), tokens, 0)


def can_read_again(tokens: Tokens) -> bool:
    return bool((is_id(tokens) | (tokens == PADDING)).all())


def embedding_marks(embeddings: torch.Tensor) -> Tokens:
    """One for each vector along the last axis."""
    hashes = (tensor_digest(vector)[-7:] for vector in embeddings.flatten(0, -2))
    marks = [EMBEDDING + int.from_bytes(each, "little") for each in hashes]
    return np.array(marks, np.int64).reshape(embeddings.shape[:-1])


def common_length(first: npt.ArrayLike, second: npt.ArrayLike) -> int:
    a, b = np.asarray(first), np.asarray(second)
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def counted_positions(tokens: Tokens, offsets: Counts | int = 0) -> torch.Tensor:
    """The positions that `generate` gives text: padding takes none."""
    real = tokens != PADDING
    return torch.from_numpy((real.cumsum(1) - 1 + np.reshape(offsets, (-1, 1))) * real)


def has_inner_padding(tokens: Tokens) -> bool:
    return bool(((tokens[:, 1:] == PADDING) & (tokens[:, :-1] != PADDING)).any())


def check_window(tokens: Tokens, start: int, window: int, *, chunked: bool) -> None:
    """A stock cache counts padding toward a window. It must not matter from column `start` on."""
    real = tokens != PADDING
    inner = (np.logical_or.accumulate(real, 1) & ~real).cumsum(1)
    if chunked:
        matters = (inner > 0) & (inner + real.cumsum(1) > window)
    else:
        matters = np.zeros_like(real)
        outside = real.cumsum(1)[:, :-window] > 0
        matters[:, window:] = outside & (inner[:, window:] > inner[:, :-window])
    if len(places := np.argwhere((matters & real)[:, start:])):
        raise ValueError(
            f"row {places[0, 0]} has padding between its tokens, and is longer than the model's "
            f"window of {window:,}, in which TightCache counts no padding; move all padding to the "
            "left, and generate() still reuses the tokens that are cached"
        )


def input_tokens(inputs: Mapping[str, Any]) -> Tokens:
    ids = inputs.get("input_ids")
    given = inputs.get("inputs_embeds") if ids is None else ids
    if given is None or given.ndim != (3 if ids is None else 2) or not given.numel():
        raise ValueError(
            f"the input's shape is {None if given is None else tuple(given.shape)}, expected "
            "input_ids of [rows, tokens] or inputs_embeds of [rows, tokens, width]"
        )
    check_on_cpu("the input is", given)
    return embedding_marks(given) if ids is None else ids.numpy().astype(np.int64)


def mark_padding(tokens: Tokens, past: Tokens, mask: Any) -> None:
    """`mask` must cover both, and say of the `past` what it said then."""
    if mask is None:  # A stock cache would attend to its old padding. Ours was never stored.
        return
    seen = past.shape[1]
    shape = len(tokens), seen + tokens.shape[1]
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
        given = tuple(mask.shape) if isinstance(mask, torch.Tensor) else type(mask).__name__
        raise ValueError(
            f"attention_mask is {given}, expected a padding mask of {shape}; "
            "a custom 4-D mask needs a stock cache"
        )
    if mask.shape != shape:
        raise ValueError(
            f"attention_mask is {tuple(mask.shape)}, expected {shape}, over the tokens cached and "
            "the new ones; extend it, or leave the cached tokens out of the input"
        )
    real = mask.bool().numpy()
    if (differs := real[:, :seen] != (past != PADDING)).any():
        row, column = np.argwhere(differs)[0]
        raise ValueError(
            f"attention_mask[{row}, {column}] is {int(real[row, column])}, which is not what it "
            "was when that token was cached; keep the earlier mask and extend it, or call reset()"
        )
    tokens[~real[:, seen:]] = PADDING


def next_positions(position_ids: torch.Tensor, tokens: Tokens, held: Counts) -> Counts:
    """Where each row goes on after `tokens`, or 0 if it has none. It has `held` tokens so far."""
    real, positions = tokens != PADDING, position_ids.numpy()
    if positions.ndim == 3:  # An image's tokens have a time, a height and a width, in any order.
        positions = positions[-3:].max(0)
    else:
        for row, given in enumerate(np.broadcast_to(positions, tokens.shape)):
            _check_rising(row, given[real[row]], held[row])
    following: Counts = ((positions + 1) * real).max(1)
    return following


def _check_rising(row: int, positions: Counts, held: int) -> None:
    if len(positions) and positions[0] < held:
        raise ValueError(
            f"row {row} continues at position {positions[0]}, but the cache has already seen "
            f"{held} of its tokens, which would be stored twice; leave them out, or call crop()"
        )
    if len(positions) > 1 and (positions[1:] <= positions[:-1]).any():
        raise ValueError(
            f"the position_ids of row {row} do not rise, as with packed sequences; "
            "give each sequence a row of its own"
        )
