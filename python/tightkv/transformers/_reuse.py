"""Reading a prompt through a prefix store: take what it has, compute the rest, and store that."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from transformers import Cache, PreTrainedModel

import tightkv
from tightkv.transformers._architectures import changing_rope_type
from tightkv.transformers._batch import Batch
from tightkv.transformers._layer import batch_of
from tightkv.transformers._prefill import CHUNK, Progress, prefill
from tightkv.transformers._tokens import PADDING, Tokens

_PAGE = 64
_PLAIN_INPUTS = {"inputs", "input_ids", "attention_mask"}

# These modes of `generate` start from an empty cache, or need all of the prompt's outputs.
_READS_ALL = (
    "assistant_model",
    "assistant_early_exit",
    "custom_generate",
    "output_hidden_states",
    "prefill_chunk_size",
    "prompt_lookup_num_tokens",
    "token_healing",
)


def read(
    model: PreTrainedModel,
    cache: Cache,
    tokens: list[int],
    progress: Progress | None = None,
    compress: Callable[[], None] | None = None,
    salt: str = "",
) -> None:
    """Fills an empty TightCache with `tokens`, and calls `compress`, whose settings are `salt`."""
    batch = batch_of(cache)
    store = batch.store
    # Scores, evictions and a RoPE that changes with length all depend on the text as a whole.
    if store is not None and not (compress or batch.scores_or_evicts or changing_rope_type(model)):
        _read_rest(model, cache, store, tokens, progress)
    elif store is None or not _adopt(batch, store.get(tokens, salt=salt, whole=True), tokens):
        prefill(model, cache, tokens, progress)
        if compress is not None:
            compress()
        if store is not None:
            store.put(tokens, batch.sequences[0], salt=salt, whole=True)


@contextmanager
def reusing(
    model: PreTrainedModel, cache: Cache, ids: Any, arguments: Mapping[str, Any]
) -> Iterator[None]:
    """Around `generate`: first reads all but the last token, and afterwards stores the answer."""
    batch = batch_of(cache)
    prompts = None if batch.store is None else _plain_prompts(model, ids, arguments)
    known = prompts is not None and (not batch.seen or batch.history is batch.stored_history)
    if prompts is not None and not batch.seen and not _reads_all(model, arguments):
        _read_rows(model, cache, prompts[:, :-1])
    yield
    if known and batch.store is not None and not batch.scores_or_evicts:
        batch.settle()
        for sequence, row in zip(batch.sequences, batch.history, strict=True):
            batch.store.put(row[row != PADDING], sequence)
        batch.stored_history = batch.history


def _adopt(batch: Batch, sequence: tightkv.Sequence, tokens: list[int]) -> int:
    """Makes a hit the only row, and returns its length."""
    if length := sequence.length():
        batch.replace([sequence], np.array([tokens[:length]], np.int32))
    return length


def _read_rest(
    model: PreTrainedModel,
    cache: Cache,
    store: tightkv.PrefixStore,
    tokens: list[int],
    progress: Progress | None,
) -> None:
    batch = batch_of(cache)
    done = _adopt(batch, store.get([*tokens, 0]), tokens)  # The last of ours needs no logits.
    # A window's pages must be stored before it frees them, if a shorter prefix is to be a hit.
    windows = [window for window in batch.windows if window]
    stores_each_chunk = bool(windows)
    chunk = max(min([CHUNK, *windows]), _PAGE)
    while done < len(tokens):
        prefill(model, cache, tokens[done : done + chunk])
        done = batch.seen
        if stores_each_chunk or done == len(tokens):
            stores_each_chunk = store.put(tokens, batch.sequences[0]) > 0
        if progress is not None:
            progress(done, len(tokens))


def _read_rows(model: PreTrainedModel, cache: Cache, prompts: Tokens) -> None:
    """Rows hit to different lengths, so each is read alone."""
    batch = batch_of(cache)
    if not prompts.size:
        return
    sequences = []
    for prompt in prompts:
        row = copy.deepcopy(cache)
        row.reset()
        if tokens := prompt[prompt != PADDING].tolist():
            read(model, row, tokens)
        sequences += batch_of(row).sequences or [batch.cache.sequence()]
    batch.replace(sequences, prompts)


def _setting(model: PreTrainedModel, arguments: Mapping[str, Any], name: str) -> Any:
    if name in arguments:
        return arguments[name]
    value = getattr(arguments.get("generation_config"), name, None)
    return getattr(model.generation_config, name, None) if value is None else value


def _reads_all(model: PreTrainedModel, arguments: Mapping[str, Any]) -> bool:
    return any(_setting(model, arguments, name) for name in _READS_ALL)


def _plain_prompts(model: PreTrainedModel, ids: Any, arguments: Mapping[str, Any]) -> Tokens | None:
    """The input, if its token ids alone decide its keys and values: no images, no positions."""
    tensors = {name for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    if not isinstance(ids, torch.Tensor) or tensors - _PLAIN_INPUTS or changing_rope_type(model):
        return None
    if ids.ndim != 2 or not ids.is_cpu or not ids.numel():
        return None
    prompts: Tokens = ids.numpy().astype(np.int32)
    mask = arguments.get("attention_mask")
    if mask is None:
        # `generate` then takes the padding token for padding, unless it also ends an answer.
        pad, ends = (_setting(model, arguments, f"{name}_token_id") for name in ("pad", "eos"))
        return None if pad in prompts and pad not in np.atleast_1d(ends) else prompts
    if not isinstance(mask, torch.Tensor) or mask.shape != ids.shape or not mask[:, -1].all():
        return None
    prompts[~mask.bool().numpy()] = PADDING
    return prompts
