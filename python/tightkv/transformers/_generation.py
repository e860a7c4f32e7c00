"""`generate` on a TightCache: goes on from whatever the cache and the prompt have in common."""

from typing import Any

import numpy as np
import torch
from transformers import Cache, PreTrainedModel

from tightkv.transformers._batch import Batch, batch_of
from tightkv.transformers._identity import counts_from_the_end
from tightkv.transformers._keyword import keyword_in
from tightkv.transformers._lengths import rope_stage
from tightkv.transformers._media import TOKEN_TYPES, mark_media, match_inputs, media_in
from tightkv.transformers._passes import check_padding
from tightkv.transformers._prefill import Prompt
from tightkv.transformers._reuse import look_up, must_read_ahead, put, read_ahead, read_rows
from tightkv.transformers._routing import Function
from tightkv.transformers._rows import Rows, longest_start
from tightkv.transformers._tokens import (
    EMBEDDING,
    MEDIA,
    PADDING,
    UNKNOWN,
    can_read_again,
    counted_positions,
    has_inner_padding,
    ids_of,
    input_tokens,
    is_id,
    mark_padding,
)

# A recurrent state is kept so many tokens before a prompt's end, since a chat template may write
# the start of an answer otherwise once it is past.
_TAIL = 16
_LONE_TOKEN_COST = 16  # In tokens of a long pass.


def decode(
    batch: Batch, method: Function, model: PreTrainedModel, ids: torch.Tensor, **inputs: Any
) -> Any:
    """Around one of `generate`'s decoding methods, whose `inputs` are ready for the model."""
    cache, config = inputs[keyword_in(inputs)], inputs["generation_config"]
    inputs["use_cache"] = config.use_cache = True
    batch.claim(model)
    with batch.calling():
        prompt, missing = _prompt(model, batch.rows, ids, inputs)
        check_padding(batch, prompt.tokens, 0)
        one_pass, embedded = counts_from_the_end(model), inputs.get("inputs_embeds") is not None
        with batch.reading(
            prompt.tokens,
            missing_ids=None if embedded else missing,
            counts_positions=missing is not None
            and not embedded
            and _has_counted_positions(prompt),
            uses_store=batch.call.uses_store and not one_pass,
        ):
            seen = batch.seen
            if missing is None:
                batch.change(rows=batch.rows.fork())
            else:
                batch.change(rows=_common_start(model, batch, prompt, embedded, one_pass))
                if not embedded and not one_pass:
                    _catch_up(model, cache, prompt, inputs, seen)
            output = method(model, ids, **inputs)
            put(batch)
        batch.change(drafting=False)  # Transformers never ends it.
    return output


def prepare_inputs(
    batch: Batch, prepare: Function, model: PreTrainedModel, ids: torch.Tensor, **kwargs: Any
) -> Any:
    """Around `prepare_inputs_for_generation`, so that no mode feeds a cached token again."""
    keyword, count = keyword_in(kwargs), kwargs.get("next_sequence_length")
    with batch.calling():
        if batch.call.prompt is None:
            _check_continues(batch.rows, ids[:, :-count] if count else ids[:, :0])
        elif batch.call.missing_ids is not None:
            ids = torch.cat([batch.call.missing_ids, ids], 1)
            kwargs["next_sequence_length"] = ids.shape[1] - batch.seen
        inputs = prepare(model, ids, **kwargs)
        if inputs.get(keyword) is not None:
            return inputs
        # Phi-3 drops its cache where its RoPE switches, to read everything again. We take that.
        if ids.shape[1] <= batch.seen or not can_read_again(batch.rows.history):
            raise ValueError(
                f"this {model.config.model_type!r} model must read the whole conversation again "
                "here, where its cached keys go stale, but some of it is not given as ids; "
                "pass all of it to an empty cache"
            )
        batch.start_from(batch.rows.emptied(len(ids)))
        return prepare(model, ids, **kwargs | {"next_sequence_length": None}) | {
            keyword: kwargs[keyword]
        }


def _prompt(
    model: PreTrainedModel, rows: Rows, ids: torch.Tensor, inputs: dict[str, Any]
) -> tuple[Prompt, torch.Tensor | None]:
    """The whole conversation, and the ids at its start that `generate` was not given.

    They are None if its past can be neither compared nor read again, and so is trusted.
    """
    embeddings, mask = inputs.get("inputs_embeds"), inputs.get("attention_mask")
    tokens = input_tokens(
        {"input_ids": ids} if embeddings is None else {"inputs_embeds": embeddings}
    )
    count, columns = tokens.shape
    if mask is None:  # Newer releases drop one that is all ones.
        mask = torch.ones(count, getattr(inputs["generation_config"], "_mask_length", 0) or columns)
    held = (
        rows.history[np.arange(count) * len(rows.history) // count] if rows.seen else tokens[:, :0]
    )
    # A mask longer than the ids is how a caller says that they are only the new tokens.
    past = held if mask.shape[1] > columns else held[:, :0]
    if past.size and embeddings is not None:
        raise ValueError(
            f"inputs_embeds has {columns} tokens, but attention_mask has {mask.shape[1]}; "
            "pass the embeddings of the whole conversation"
        )
    mark_padding(tokens, past, mask)
    per_token = {x: inputs[x] for x in ("position_ids", *TOKEN_TYPES) if inputs.get(x) is not None}
    mark_media(model, tokens, inputs | {x: y[..., -columns:] for x, y in per_token.items()})
    if not past.size:
        match_inputs(model, tokens, held)
    missing = torch.from_numpy(ids_of(past))
    prompt = Prompt(
        np.hstack([past, tokens]), torch.cat([missing, ids], 1), per_token, media_in(inputs)
    )
    return prompt, None if past.size and (tokens <= MEDIA).any() else missing


def _catch_up(
    model: PreTrainedModel, cache: Cache, prompt: Prompt, inputs: dict[str, Any], seen: int
) -> None:
    """Leaves the cache with a start of the prompt, and `inputs` with what the rest needs.

    It had `seen` tokens before it was cut to what it has in common with the prompt.
    """
    batch, config, end = batch_of(cache), inputs["generation_config"], len(prompt) - 1
    layout = batch.layout
    chunk, config.prefill_chunk_size = config.prefill_chunk_size, None
    tail = [len(prompt) - _TAIL] if layout.recurrent_shapes and end - batch.seen > _TAIL else []
    has_drafts = "assistant_model" in inputs or config.prompt_lookup_num_tokens
    hard_to_undo = batch.scores_or_evicts or layout.recurrent_shapes
    looks_up = (not batch.seen or 2 * batch.seen < min(seen, end)) and _can_look_up(batch, prompt)
    # Hooks may act on a pass as a whole, so a prompt is cut into several only for a reason.
    cuts = must_read_ahead(batch) or layout.one_by_one or (has_drafts and hard_to_undo)

    if config.output_hidden_states and not chunk and not (layout.one_by_one and batch.seen):
        pass  # The caller wants them for all new tokens, from one pass.
    elif looks_up and (cuts or len(prompt.tokens) > 1 or (prompt.tokens == PADDING).any()):
        read_rows(model, cache, prompt, chunk, tail)
    else:
        if looks_up:
            look_up(model, cache, prompt, end)
        if not cuts:
            end = max([end - (end - batch.seen) % (chunk or len(prompt)), *tail])
        read_ahead(model, cache, prompt, end, chunk=chunk, more=tail)
    for name in prompt.media if batch.seen else ():
        del inputs[name]


def _common_start(
    model: PreTrainedModel, batch: Batch, prompt: Prompt, embedded: bool, one_pass: bool
) -> Rows:
    """It leaves the last token out, whose logits are needed."""
    tokens, candidates = prompt.tokens, [batch.rows, *batch.state.checkpoints]
    has_media = bool(prompt.media) or not (tokens >= 0).any()  # Token types may mark them all.
    unreadable = (tokens == UNKNOWN) | (tokens <= MEDIA) & (not has_media)
    missing = batch.call.missing_ids
    if missing is not None:
        unreadable[:, : missing.shape[1]] |= tokens[:, : missing.shape[1]] >= EMBEDDING
    if not unreadable.any():
        stage, weights = rope_stage(model.config, len(prompt)), batch.call.weights
        candidates = [x for x in candidates if x.stage == stage and x.weights == weights]
    start = longest_start(tokens[:, :-1], candidates, batch.rows)
    if unreadable[:, start.seen :].any():
        raise ValueError(
            f"the input must be read from token {start.seen} on, but the cache got some of those "
            "from images or embeddings that this call lacks; pass them again, or call reset()"
        )
    # A model takes all of a prompt's media in one pass, and some only in the first.
    rest = tokens[:, start.seen :]
    starts_over = one_pass or bool((rest <= MEDIA).any())
    if batch.layout.one_by_one:
        starts_over |= embedded or PADDING in rest or rest.shape[1] * _LONE_TOKEN_COST > len(prompt)
    return start.emptied(len(tokens)) if starts_over and not unreadable.any() else start


def _has_counted_positions(prompt: Prompt) -> bool:
    positions, real = prompt.per_token.get("position_ids"), prompt.tokens != PADDING
    if positions is None or positions.shape[-1] != len(prompt):
        return positions is None
    return bool((positions == counted_positions(prompt.tokens)).numpy()[..., real].all())


def _can_look_up(batch: Batch, prompt: Prompt) -> bool:
    if batch.store is None or not batch.call.uses_store or batch.layout.rope_changes:
        return False
    if batch.layout.recurrent_shapes and has_inner_padding(prompt.tokens):
        return False
    real = prompt.tokens != PADDING
    if (prompt.tokens <= MEDIA).any():  # Media cannot be divided among rows.
        return len(real) == 1 and bool(real.all())
    return batch.call.counts_positions and bool(real[:, -1].all())


def _check_continues(rows: Rows, skipped: torch.Tensor) -> None:
    """For a decoding loop of the caller's own, which skips tokens without looking at them."""
    if skipped.shape != rows.history.shape:
        return
    if len(differences := np.argwhere(is_id(rows.history) & (rows.history != skipped.numpy()))):
        row, column = differences[0]
        raise ValueError(
            f"token {column} of the input is {skipped[row, column]}, but row {row} of the cache "
            f"holds {rows.history[row, column]} there; cut the cache back with crop() or reset()"
        )
