"""Reading a prompt through a prefix store: take what it has, compute the rest, and store that."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch
from transformers import Cache, PreTrainedModel

from tightkv._core import PAGE_TOKENS
from tightkv.transformers._batch import Batch, batch_of
from tightkv.transformers._lengths import rope_stage
from tightkv.transformers._policies import DEFAULT_SUMMARIES
from tightkv.transformers._prefill import CHUNK, Progress, Prompt, feed, prefill, stops, text_prompt
from tightkv.transformers._rows import Rows, join_rows
from tightkv.transformers._tokens import EMBEDDING, MEDIA, PADDING, Tokens


def read(
    model: PreTrainedModel,
    cache: Cache,
    tokens: list[int],
    progress: Progress | None = None,
    compress: Callable[[], None] | None = None,
    salt: str = "",
) -> None:
    """Fills an empty TightCache with `tokens`, and calls `compress`, whose settings are `salt`."""
    batch, prompt = batch_of(cache), text_prompt(model, np.array([tokens], np.int64))
    with batch.reading(prompt.tokens):
        # Scores, evictions and a RoPE that changes with length all depend on the text as a whole.
        if batch.store is not None and not (
            compress or batch.scores_or_evicts or batch.layout.rope_changes
        ):
            read_ahead(
                model.base_model, cache, prompt, len(prompt), look_up=True, progress=progress
            )
        elif not _take_whole(batch, prompt.tokens, salt):
            prefill(model, cache, tokens, progress)
            if compress is not None:
                compress()
            put(batch, whole=salt)


def take_stored(model: PreTrainedModel, cache: Cache, tokens: list[int], salt: str) -> bool:
    """Fills an empty TightCache with what `read` stored whole, if its store has that."""
    batch, prompt = batch_of(cache), text_prompt(model, np.array([tokens], np.int64))
    with batch.reading(prompt.tokens):
        return _take_whole(batch, prompt.tokens, salt)


def read_ahead(
    model: torch.nn.Module,
    cache: Cache,
    prompt: Prompt,
    end: int,
    *,
    look_up: bool = False,
    chunk: int | None = None,
    more: Iterable[int] = (),
    progress: Progress | None = None,
) -> None:
    """Reads up to `end`, and stores that. With `look_up`, the prompt is one row without padding."""
    batch, more = batch_of(cache), [*more]
    store, budget = batch.store, batch.options.get("budget")
    stores_whole = look_up and batch.scores_or_evicts and not batch.seen
    if stores_whole and _take_whole(batch, prompt.tokens[:, :end], ""):
        return
    shared = 0
    if look_up and store is not None and (salt := _salt(batch)) is not None:
        hit, shared = store._longest(prompt.tokens[0, :end], salt)
        if hit.seen > batch.seen and not (prompt.tokens[:, hit.seen :] <= MEDIA).any():
            batch.start_from(_adopted(batch, hit, prompt))
            stores_whole = False  # A prefix has no scores.
    if store is not None:
        # Pages must be stored before a window or a budget frees them, and a recurrent state where
        # a page ends, if a shorter prefix is to be a hit.
        chunk = min(chunk or CHUNK, max(min([CHUNK, *filter(None, batch.windows)]), PAGE_TOKENS))
        more += [budget or 0]
        if batch.layout.recurrent_shapes:
            ends = range(store._first_page, end + 1, PAGE_TOKENS)
            more, chunk = [*more, shared, *ends[:: chunk // PAGE_TOKENS or 1][1:], *ends[-1:]], None
    stores_each = bool(any(batch.windows) or budget or batch.layout.recurrent_shapes)
    for stop in stops(cache, prompt, end, chunk or len(prompt), more):
        feed(model, cache, prompt, stop)
        if stores_each or stop == end:
            stores_each = put(batch) and stores_each
        if progress is not None:
            progress(stop, end)
    if stores_whole and batch.seen == end and not prompt.media:
        put(batch, whole="")


def read_rows(
    model: PreTrainedModel, cache: Cache, prompt: Prompt, chunk: int | None, more: list[int]
) -> None:
    """All but the last token. Rows hit the store to different lengths, so each is read alone."""
    batch, tokens = batch_of(cache), prompt.tokens
    if len(tokens) == 1 and (tokens != PADDING).all():
        read_ahead(model, cache, prompt, len(prompt) - 1, look_up=True, chunk=chunk, more=more)
        return
    before, parts = batch.rows, {}
    try:
        for name, row in {row.tobytes(): row for row in tokens}.items():
            alone, batch.rows = text_prompt(model, row[None, row != PADDING]), batch.blank(1)
            with batch.reading(alone.tokens):
                read_ahead(model, cache, alone, len(alone) - 1, look_up=True, chunk=chunk)
            parts[name] = batch.rows
    except BaseException:
        batch.rows = before
        raise
    batch.start_from(join_rows([parts[row.tobytes()].fork() for row in tokens], tokens[:, :-1]))


def put(batch: Batch, whole: str | None = None) -> bool:
    """Stores the rows as prefixes, or `whole` under that salt. Says whether the store took any."""
    rows, salt = batch.rows, _salt(batch) if whole is None else _whole_salt(batch, whole)
    if batch.store is None or salt is None or rows.weights != batch.weights or rows.stage is None:
        return False
    has_media = (rows.history <= MEDIA).any()  # Their marks tell of their positions too.
    if (rows.history == EMBEDDING).any() or (rows.offsets.any() and not has_media):
        return False
    if batch.layout.rope_changes and whole is None:
        return False
    return batch.store._keep(rows, salt, whole is not None)


def _take_whole(batch: Batch, tokens: Tokens, settings: str) -> bool:
    salt = _whole_salt(batch, settings)
    if batch.store is None or salt is None or (tokens <= MEDIA).any():
        return False
    if (hit := batch.store._whole(tokens[0], salt)) is None:
        return False
    batch.start_from(_adopted(batch, hit, Prompt(tokens)))
    return True


def _adopted(batch: Batch, hit: Rows, prompt: Prompt) -> Rows:
    positions, offset = prompt.per_token.get("position_ids"), 0
    if positions is not None and hit.seen < len(prompt):
        offset = int(positions[..., 0, hit.seen].flatten()[-1]) - hit.seen
    stage = rope_stage(batch.model.config, hit.seen)
    return replace(hit, offsets=np.array([offset]), weights=batch.weights, stage=stage)


def _whole_salt(batch: Batch, settings: str) -> str | None:
    """What an eviction left depends on the summaries too, and on a function, which has no name."""
    policy = batch.options.get("policy")
    if policy is not None and policy.function is not None:
        return None
    if policy is not None and policy.summaries != DEFAULT_SUMMARIES:
        settings += f" summaries={policy.summaries}"
    return _salt(batch, settings)


def _salt(batch: Batch, settings: str = "") -> str | None:
    """None if nothing can be stored for the model as it is."""
    change = None if batch.store is None else batch.store._change(batch.model, batch.weights)
    return None if change is None else "\0".join(filter(None, [settings, batch.salt, change]))
