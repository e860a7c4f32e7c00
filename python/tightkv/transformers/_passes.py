"""Runs a forward pass on a batch, within a call that undoes it if it fails."""

from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from tightkv.transformers._attention import check_fixed
from tightkv.transformers._batch import Batch
from tightkv.transformers._forward_pass import ForwardPass
from tightkv.transformers._identity import Fingerprint, glance
from tightkv.transformers._layers import recurrent_state
from tightkv.transformers._lengths import rope_stage
from tightkv.transformers._media import TOKEN_TYPES, mark_media, media_in
from tightkv.transformers._model import input_names
from tightkv.transformers._routing import Function, attending_with
from tightkv.transformers._rows import Rows
from tightkv.transformers._scoring import choose_scoring, complete_scores
from tightkv.transformers._tokens import (
    PADDING,
    Counts,
    Tokens,
    check_window,
    counted_positions,
    has_inner_padding,
    input_tokens,
    mark_padding,
    next_positions,
)


def check_padding(batch: Batch, history: Tokens, start: int) -> None:
    if has_inner_padding(history):
        layers = zip(batch.layout.attention, batch.windows, strict=True)
        for window, chunked in {(w, x.chunked) for x, w in layers if w and w == x.window}:
            check_window(history, start, window, chunked=chunked)


def run_pass(
    batch: Batch, forward: Function, model: PreTrainedModel, inputs: dict[str, Any]
) -> Any:
    for name in ("output_attentions", "is_causal"):
        check_fixed(name, inputs.get(name, getattr(model.config, name, None)))
    before, tokens = batch.rows, input_tokens(inputs)
    count, columns = tokens.shape
    if batch.layout.one_by_one and columns > 1 and before.seen:
        raise ValueError(
            f"the input has {columns} tokens, but this {model.config.model_type!r} model forgets "
            "its recurrent state unless it goes on a token at a time; do so, or use generate() "
            "without an assistant or prompt lookup"
        )
    # Past its prompt, a call has rows of its own, which it drops if it fails.
    prompt, drafting = batch.call.prompt, batch.state.drafting
    in_place = prompt is not None and before.seen >= prompt.shape[1] and not drafting
    rows = before if in_place and count == len(before.sequences) else _forks(batch, count)
    mark_padding(tokens, rows.history, inputs.get("attention_mask"))
    if prompt is None:
        mark_media(model, tokens, inputs)
    elif rows.seen < prompt.shape[1]:
        known = prompt[:, rows.seen :][:, :columns]
        tokens[:, : known.shape[1]] = known
    history = np.concatenate([rows.history, tokens], axis=1)
    check_padding(batch, history, rows.seen)
    held = rows.lengths()
    lengths = held + (tokens != PADDING).sum(1)
    _check_length(batch, int(lengths.max()))
    offsets = _offsets(batch, model, rows, tokens, inputs, held, lengths)
    weights = _weights(batch, rows, columns)
    choose_scoring(batch, rows, tokens, are_new=not rows.seen)
    if budget := batch.options.get("budget"):
        for row in np.flatnonzero((held <= budget) & (lengths > budget)):
            complete_scores(batch, rows.sequences[row], rows.history[row])

    has_more = columns > 1 and (
        any(inputs.get(x) is not None for x in TOKEN_TYPES) or media_in(inputs)
    )
    current = ForwardPass(
        batch.core,
        batch.layout,
        rows.sequences,
        tokens,
        inputs=input_names(model),
        reads_masks=bool(has_more),
        observer=batch.call.observer,
    )
    randomness = torch.get_rng_state() if batch.store is not None or model.training else None
    if batch.layout.recurrent_shapes:
        batch.renew_layers(rows.recurrent)
    batch.change(rows=rows)
    with batch.calling(forward_pass=current), attending_with(current.attend):
        output = forward(model, **inputs)
    current.check_finished()

    if offsets is None:
        offsets = np.resize(model.base_model.rope_deltas.numpy(), count)  # type: ignore[operator]
    stage = rope_stage(model.config, (lengths + offsets).max()) if batch.layout.rope_changes else 0
    repeatable = not (
        current.text_saw_later_tokens
        or _used_dropout(model, randomness)
        or (batch.layout.recurrent_shapes and has_inner_padding(history))  # It changes the state.
    )
    after = Rows(
        rows.sequences,
        history,
        offsets,
        recurrent_state(batch.layers) if batch.layout.recurrent_shapes else {},
        weights,
        stage if repeatable and (not rows.seen or rows.stage == stage) else None,
        rows.variant,
    )
    batch.change(rows=after, before_draft=before if drafting else None)
    if not drafting and columns > 1 and not _ends_prompt_of_hybrid(batch):
        batch.keep_checkpoint()
    return output


def _forks(batch: Batch, count: int) -> Rows:
    """Each row is repeated in place, as `generate` repeats its input for beams."""
    held = len(batch.rows.sequences)
    if not held:
        return Rows.blank(batch.core, count)
    if count % held:
        raise ValueError(
            f"the input has {count} rows, expected the cache's {held} or a multiple of that; "
            "call batch_select_indices() or reset()"
        )
    forks = batch.rows.fork()
    return forks if count == held else forks.select(np.repeat(range(held), count // held).tolist())


def _offsets(
    batch: Batch,
    model: PreTrainedModel,
    rows: Rows,
    tokens: Tokens,
    inputs: dict[str, Any],
    held: Counts,
    lengths: Counts,
) -> Counts | None:
    """Those of the rows after the pass, which takes them from `held` tokens to `lengths`.

    None if the model is about to work them out.
    """
    positions = inputs.get("position_ids")
    # Such a model remembers how far images moved the positions, but for its last caller only.
    remembers = positions is None and hasattr(model.base_model, "rope_deltas")
    if remembers and media_in(inputs):
        return None
    if rows.seen and (remembers or (positions is not None and batch.call.counts_positions)):
        inputs["position_ids"] = counted_positions(tokens, held + rows.offsets)
        return rows.offsets
    if positions is None:
        following = np.full_like(held, batch.layout.first_position + rows.seen + tokens.shape[1])
        return following - lengths
    following = next_positions(positions, tokens, held + rows.offsets.clip(max=0))
    return np.where(lengths > held, following - lengths, rows.offsets)


def _weights(batch: Batch, rows: Rows, columns: int) -> Fingerprint | None:
    """Later passes take only a glance, and lone tokens count on the checks before and after."""
    now = batch.call.weights
    if not rows.seen:
        return now or batch.fingerprint()
    if now is not None or rows.weights is None:
        return now if now is rows.weights or now == rows.weights else None
    return rows.weights if columns == 1 or glance(batch.model) == rows.weights.glance else None


def _used_dropout(model: PreTrainedModel, randomness: torch.Tensor | None) -> bool:
    if randomness is None or torch.equal(randomness, torch.get_rng_state()):
        return False
    return any(module.training for module in model.modules())  # Else another thread drew.


def _ends_prompt_of_hybrid(batch: Batch) -> bool:
    """`generate` has kept a checkpoint a little earlier, from which it can answer again."""
    ends_prompt = batch.call.prompt is not None and batch.seen == batch.call.prompt.shape[1]
    return ends_prompt and bool(batch.rows.recurrent) and bool(batch.state.checkpoints)


def _check_length(batch: Batch, length: int) -> None:
    if length <= batch.layout.position_limit:
        return
    for layer, window in zip(batch.layout.attention, batch.windows, strict=True):
        idle = window is None and layer.window and layer.window >= batch.layout.position_limit
        if idle and not layer.chunked and length > (layer.window or 0):
            raise ValueError(
                f"{length:,} tokens pass layer {layer.index}'s window of {layer.window:,}, which "
                "the cache left out since the model was trained on no more; shorten the input, or "
                f"make the cache with window={layer.window}"
            )
