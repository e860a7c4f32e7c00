"""The record of what a cache has been fed, and the checks of new input against it.

Transformers trusts the caller to keep the input and the cache in step, and gives wrong tokens
when they are not. These checks run before anything is stored.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

# [rows, columns]: a token id, or one of the two marks below.
Tokens = npt.NDArray[np.int32]
PADDING = -1
EMBEDDING = -2  # Given as `inputs_embeds`, so its id is unknown.

NO_TOKENS: Tokens = np.empty((0, 0), np.int32)

_FED_AGAIN = (
    "Cached tokens would be stored twice with use_cache=False, with assisted or prompt-lookup "
    "decoding, and with chunked prefill in older releases of Transformers; start those modes on an "
    "empty cache"
)


def new_tokens(arguments: Mapping[str, Any], history: Tokens) -> Tokens:
    """The tokens that a forward pass with these arguments would add to `history`."""
    tokens = _input_tokens(arguments)
    rows, columns = tokens.shape
    past = expand_rows(history, rows)
    mask = _padding_mask(arguments.get("attention_mask"), (rows, past.shape[1] + columns))
    _check_past_padding(past, mask)
    if mask is not None:
        tokens[~mask[:, past.shape[1] :]] = PADDING
    if (positions := arguments.get("position_ids")) is not None:
        _check_positions(np.broadcast_to(positions.numpy(), tokens.shape), tokens, past)
    return tokens


def expand_rows(history: Tokens, rows: int) -> Tokens:
    """Repeats each row in place, as `generate` does with its input for beams."""
    held = len(history)
    if held == rows:
        return history
    if held == 0:
        return np.empty((rows, 0), np.int32)
    if rows % held:
        raise ValueError(
            f"the input has {rows} rows, expected the cache's {held} or a multiple of that; "
            "call batch_select_indices() or reset()"
        )
    return history.repeat(rows // held, axis=0)


def check_conversation(ids: torch.Tensor, history: Tokens) -> None:
    """`generate` skips as many tokens as the cache has seen, without looking at them."""
    seen = history.shape[1]
    remedy = (
        "pass generate() the whole conversation and at least one new token, "
        "or cut the cache back with crop() or reset()"
    )
    if ids.shape[1] <= seen:
        raise ValueError(
            f"the input has {ids.shape[1]} tokens, but the cache has already seen {seen}; {remedy}"
        )
    rows = max(len(ids), len(history))
    if rows % len(ids):
        return  # The forward pass refuses this, or beams make the rows match.
    skipped = ids[:, :seen].numpy().repeat(rows // len(ids), axis=0)
    past = expand_rows(history, rows)
    differences = np.argwhere((past >= 0) & (past != skipped))
    if len(differences):
        row, column = differences[0]
        raise ValueError(
            f"token {column} of the input is {skipped[row, column]}, but row {row} of the cache "
            f"holds {past[row, column]} there; {remedy}"
        )


def _input_tokens(arguments: Mapping[str, Any]) -> Tokens:
    ids = arguments.get("input_ids")
    given = arguments.get("inputs_embeds") if ids is None else ids
    if given is None or given.ndim != (3 if ids is None else 2):
        raise ValueError(
            f"the input's shape is {None if given is None else tuple(given.shape)}, expected "
            "input_ids of [rows, tokens] or inputs_embeds of [rows, tokens, width]"
        )
    if not given.is_cpu:
        raise ValueError(
            f"the input is on {str(given.device)!r}, but TightCache runs only on the CPU, not on "
            "a GPU; move the model and its input there, or use a stock cache"
        )
    if ids is None:
        return np.full(given.shape[:2], EMBEDDING, np.int32)
    tokens: Tokens = ids.numpy().astype(np.int32)
    return tokens


def _padding_mask(mask: Any, shape: tuple[int, int]) -> npt.NDArray[np.bool_] | None:
    if mask is None:
        return None
    if not isinstance(mask, torch.Tensor) or mask.ndim != 2:
        given = tuple(mask.shape) if isinstance(mask, torch.Tensor) else type(mask).__name__
        raise ValueError(
            f"attention_mask is {given}, expected a padding mask of {shape}; "
            "a custom 4-D mask needs a stock cache"
        )
    if mask.shape != shape:
        raise ValueError(
            f"attention_mask is {tuple(mask.shape)}, expected {shape}, over the tokens cached and "
            f"the new ones; extend it, unless the input repeats cached tokens. {_FED_AGAIN}"
        )
    return mask.bool().numpy()


def _check_past_padding(past: Tokens, mask: npt.NDArray[np.bool_] | None) -> None:
    # Without a mask, a stock cache would attend to its old padding. Ours was never stored.
    if mask is None:
        return
    differs = mask[:, : past.shape[1]] != (past != PADDING)
    if differs.any():
        row, column = np.argwhere(differs)[0]
        raise ValueError(
            f"attention_mask[{row}, {column}] is {int(mask[row, column])}, which is not what it "
            "was when that token was cached; keep the earlier mask and extend it, or call reset()"
        )


def _check_positions(positions: npt.NDArray[np.int64], tokens: Tokens, past: Tokens) -> None:
    for row, real in enumerate(tokens != PADDING):
        given = positions[row][real]
        # Padding is counted only when it matters, to keep a decode step independent of length.
        if len(given) and given[0] < past.shape[1]:
            held = np.count_nonzero(past[row] != PADDING)
            if given[0] < held:
                raise ValueError(
                    f"row {row} continues at position {given[0]}, but the cache has already seen "
                    f"{held} of its tokens. {_FED_AGAIN}"
                )
        if len(given) > 1 and (given[1:] <= given[:-1]).any():
            raise ValueError(
                f"the position_ids of row {row} do not rise, as with packed sequences; "
                "give each sequence a row of its own"
            )
