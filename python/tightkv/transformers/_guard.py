"""Computes a few tokens of a hit, to see that the model which stored it computes as this one does.

No identity covers all that can change a model, such as a hook that steers it.
"""

import numpy as np
import torch
from transformers import Cache

import tightkv
from tightkv._core import DEFAULT_FORMAT
from tightkv.transformers._batch import Batch, batch_of
from tightkv.transformers._layout import per_layer, sinks_of
from tightkv.transformers._prefill import feed, text_prompt
from tightkv.transformers._rows import Rows
from tightkv.transformers._tokens import common_length, ids_of, is_id

_TOKENS = 4

# As shares of a key's length: what other batches and kernels may change, and what rounding may.
_NOISE = {torch.float32: 0.005, torch.float16: 0.02, torch.bfloat16: 0.08}
_ROUNDING = {"exact": 0, "int8": 0.05, "int4": 0.3, "int3": 0.5, "int2": 0.9}


def agrees(model: torch.nn.Module, cache: Cache, hit: Rows, *, is_prefix: bool) -> bool:
    """The first tokens are exact, and so show the most. The last show what acts only later."""
    batch, tokens = batch_of(cache), hit.history
    # Only the first token is alike under all RoPE frequencies.
    first = tokens[0, : 1 if hit.stage else _TOKENS]
    trials = [(Rows.blank(batch.core, 1), common_length(first, ids_of(first)))]
    if is_prefix and hit.seen > 2 * _TOKENS and is_id(tokens[:, -_TOKENS:]).all():
        start = None if hit.recurrent else hit.start_of(tokens[:, :-_TOKENS])
        trials += [] if start is None else [(start, hit.seen)]
    for start, stop in trials:
        if stop == 0:
            continue
        prompt = text_prompt(batch.model, tokens[:, :stop], start.offsets)
        with batch.calling(trial=True, prompt=tokens, observer=None, uses_store=False):
            batch.change(rows=start)
            feed(model, cache, prompt, stop)
            pair = hit.sequences[0], batch.rows.sequences[0]
            layers = range(len(batch.windows))
            if any(_differs(batch, *pair, i, range(start.seen, stop), hit) for i in layers):
                return False
    return True


def _differs(
    batch: Batch,
    stored: tightkv.Sequence,
    computed: tightkv.Sequence,
    number: int,
    positions: range,
    hit: Rows,
) -> bool:
    """Half of the tokens may differ, as one does that rounding has sent to another expert."""
    layer = batch.layout.attention[number]
    key_format = per_layer(batch.options, "format")[number] or DEFAULT_FORMAT
    value_format = per_layer(batch.options, "value_format")[number] or key_format
    exact = positions.stop <= sinks_of(batch.options, number)
    rounding = 0 if exact else max(_ROUNDING[key_format], _ROUNDING[value_format])
    is_coarse = batch.options["dtype"] == "bfloat16"
    allowed = _NOISE[torch.bfloat16 if is_coarse else batch.layout.dtype] + rounding
    sides = [("k", layer.key_dim), ("v", layer.value_dim)][bool(hit.stage) :]
    for side, dim in sides:
        theirs, ours = np.empty((2, len(positions), layer.kv_heads, dim), np.float32)
        try:
            stored.read_range(number, positions.start, **{side: theirs})
            computed.read_range(number, positions.start, **{side: ours})
        except ValueError:  # A window or an eviction has dropped them.
            return False
        errors, sizes = (np.linalg.norm(x, axis=(1, 2)) for x in (theirs - ours, ours))
        if (errors > allowed * sizes).mean() > 0.5:
            return True
    return False
