"""Reading a prompt through a prefix store: take what it has, compute the rest, and store that."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np
import torch
from transformers import Cache, PreTrainedModel

from tightkv._core import DEFAULT_SUMMARIES, PAGE_TOKENS
from tightkv.transformers._batch import Batch, batch_of
from tightkv.transformers._guard import agrees
from tightkv.transformers._lengths import rope_stage
from tightkv.transformers._prefill import CHUNK, Progress, Prompt, feed, prefill, stops, text_prompt
from tightkv.transformers._rows import Rows, join_rows
from tightkv.transformers._scoring import choose_scoring
from tightkv.transformers._tokens import EMBEDDING, MEDIA, PADDING, UNKNOWN, Tokens

# So many models may share one identity in a store, and differ in what it does not cover.
_VARIANTS = 4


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
    with batch.reading(prompt.tokens, will_evict=compress is not None):
        # Scores, evictions and a RoPE that changes with length all depend on the text as a whole.
        if batch.store is not None and not (
            compress or batch.scores_or_evicts or batch.layout.rope_changes
        ):
            read_ahead(
                model.base_model, cache, prompt, len(prompt), looks_up=True, progress=progress
            )
        elif not take_whole(model.base_model, cache, prompt.tokens, salt):
            prefill(model, cache, tokens, progress)
            if compress is not None:
                compress()
            put(batch, whole=salt)


def must_read_ahead(batch: Batch) -> bool:
    """Whether a store needs something of a prompt that is gone by the end of one pass over it."""
    loses = any(batch.windows) or batch.scores_or_evicts or batch.layout.recurrent_shapes
    return bool(loses) and batch.store is not None and batch.call.uses_store


def read_ahead(
    model: torch.nn.Module,
    cache: Cache,
    prompt: Prompt,
    end: int,
    *,
    looks_up: bool = False,
    chunk: int | None = None,
    more: Iterable[int] = (),
    progress: Progress | None = None,
) -> None:
    """Reads up to `end`, and stores that. If it `looks_up`, the prompt is one row, unpadded."""
    batch, more = batch_of(cache), [*more]
    store, budget = batch.store if batch.call.uses_store else None, batch.options.get("budget")
    stores_whole = looks_up and batch.scores_or_evicts and not batch.seen
    if stores_whole and take_whole(model, cache, prompt.tokens[:, :end], ""):
        return
    shared = look_up(model, cache, prompt, end) if looks_up else 0
    stores_whole = stores_whole and not batch.seen  # A prefix may lack some of a policy's state.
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


def look_up(model: torch.nn.Module, cache: Cache, prompt: Prompt, end: int) -> int:
    """Takes the longest stored prefix of one row's first `end` tokens, if the cache has fewer.

    Returns how many of them have pages in the store.
    """
    batch, tokens = batch_of(cache), prompt.tokens
    budget = batch.options.get("budget")  # Past it, a miss would have evicted on the way.
    for variant in range(_VARIANTS):
        if batch.store is None or (salt := _salt(batch, variant)) is None:
            return 0
        hit, shared = batch.store._longest(tokens[0, : min(end, budget or end)], salt)
        if hit.seen <= batch.seen or (tokens[:, hit.seen :] <= MEDIA).any():
            _take_variant(batch, variant)
            return shared
        if budget and (hit.history <= MEDIA).any() and hit.sequences[0]._native.unscored_length():
            return shared
        if _take(model, cache, replace(hit, variant=variant), prompt, is_prefix=True):
            return shared
    _take_variant(batch, _VARIANTS)
    return 0


def take_whole(model: torch.nn.Module, cache: Cache, tokens: Tokens, settings: str) -> bool:
    """Fills an empty TightCache with what was stored whole, if its store has that."""
    batch = batch_of(cache)
    for variant in range(_VARIANTS):
        salt = _whole_salt(batch, variant, settings)
        if batch.store is None or salt is None or (tokens <= MEDIA).any():
            return False
        if (hit := batch.store._whole(tokens[0], salt)) is None:
            _take_variant(batch, variant)
            return False
        if _take(model, cache, replace(hit, variant=variant), Prompt(tokens), is_prefix=False):
            return True
    _take_variant(batch, _VARIANTS)
    return False


def read_rows(
    model: PreTrainedModel, cache: Cache, prompt: Prompt, chunk: int | None, more: list[int]
) -> None:
    """All but the last token. Rows hit the store to different lengths, so each is read alone."""
    batch, tokens = batch_of(cache), prompt.tokens
    if len(tokens) == 1 and (tokens != PADDING).all():
        read_ahead(model, cache, prompt, len(prompt) - 1, looks_up=True, chunk=chunk, more=more)
        return
    parts = {}
    for name, row in {row.tobytes(): row for row in tokens}.items():
        alone = text_prompt(model, row[None, row != PADDING])
        with batch.calling(trial=True, prompt=alone.tokens):
            batch.change(rows=Rows.blank(batch.core, 1))
            read_ahead(model, cache, alone, len(alone) - 1, looks_up=True, chunk=chunk)
            parts[name] = batch.rows
    batch.start_from(join_rows([parts[row.tobytes()].fork() for row in tokens], tokens[:, :-1]))


def put(batch: Batch, whole: str | None = None) -> bool:
    """Stores the rows as prefixes, or `whole` under that salt. Says whether the store took any."""
    rows = batch.rows
    salt = _salt(batch, rows.variant) if whole is None else _whole_salt(batch, rows.variant, whole)
    if batch.store is None or salt is None or rows.weights != batch.call.weights:
        return False
    has_media = (rows.history <= MEDIA).any()  # Their marks tell of their positions too.
    has_embeddings = ((rows.history >= EMBEDDING) | (rows.history == UNKNOWN)).any()
    if has_embeddings or (rows.offsets.any() and not has_media) or rows.stage is None:
        return False
    if batch.layout.rope_changes and whole is None:
        return False
    return batch.store._keep(rows, salt, whole is not None)


def _take(
    model: torch.nn.Module, cache: Cache, hit: Rows, prompt: Prompt, *, is_prefix: bool
) -> bool:
    batch, positions, offset = batch_of(cache), prompt.per_token.get("position_ids"), 0
    if positions is not None and hit.seen < len(prompt):
        offset = int(positions[..., 0, hit.seen].flatten()[-1]) - hit.seen
    stage = rope_stage(batch.model.config, hit.seen)
    hit = replace(hit, offsets=np.array([offset]), weights=batch.call.weights, stage=stage)
    choose_scoring(batch, hit, hit.history, are_new=is_prefix)
    if agreed := agrees(model, cache, hit, is_prefix=is_prefix):
        batch.start_from(hit)
    return agreed


def _take_variant(batch: Batch, variant: int) -> None:
    """After a miss, under which what is read next will be stored."""
    if variant > batch.rows.variant:
        rows = batch.rows if batch.rows.sequences else Rows.blank(batch.core, 1)
        batch.change(rows=replace(rows, variant=variant))


def _whole_salt(batch: Batch, variant: int, settings: str) -> str | None:
    """What an eviction left depends on the summaries too, and on a function, which has no name."""
    policy = batch.options.get("policy")
    if policy is not None and policy.function is not None:
        return None
    if policy is not None and policy.summaries != DEFAULT_SUMMARIES:
        settings += f" summaries={policy.summaries}"
    return _salt(batch, variant, settings)


def _salt(batch: Batch, variant: int, settings: str = "") -> str | None:
    """None if nothing can be stored for the model as it is."""
    weights = batch.call.weights
    if batch.store is None or weights is None or not batch.call.uses_store or variant == _VARIANTS:
        return None
    change = batch.store._change(batch.model, weights)
    parts = [settings, batch.salt, change, f"variant {variant}" if variant else ""]
    return None if change is None else "\0".join(filter(None, parts))
