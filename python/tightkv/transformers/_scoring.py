"""Scores for the default policy, which a cache pays for only once it needs them.

Text can be read again for its scores. Other input cannot, and is scored as it arrives.
"""

import tightkv
from tightkv._core import DEFAULT_POLICY, DEFAULT_SUMMARIES
from tightkv.transformers._batch import Batch, BatchCache
from tightkv.transformers._prefill import prefill
from tightkv.transformers._rows import Rows
from tightkv.transformers._tokens import PADDING, Tokens, can_read_again


def choose_scoring(batch: Batch, rows: Rows, tokens: Tokens, *, are_new: bool) -> None:
    """For rows that are about to read `tokens`. Once they score, they go on doing so."""
    if batch.scores_or_evicts:
        return
    wanted = batch.call.will_evict or batch.options.get("max_bytes") is not None
    wanted = wanted or not can_read_again(tokens)
    for sequence in rows.sequences if wanted or are_new else ():
        sequence._native.set_scored(wanted)


def complete_scores(batch: Batch, sequence: tightkv.Sequence, history: Tokens) -> None:
    """Reads again the tokens of a row that have no scores, if its policy goes by such."""
    tokens = history[history != PADDING][: sequence._native.unscored_length()]
    policy, has_budget = batch.options.get("policy"), batch.options.get("budget") is not None
    if not len(tokens) or (has_budget and not sequence._native.is_scored()):
        return  # The last was saved under the policy of keys, and stays under it.
    if batch.model is None or not can_read_again(tokens):
        if policy is not None:
            return
        remedy = (
            "call the model with this cache once, since it was unpickled without it"
            if batch.model is None
            else "give an empty cache the same input, with its images or embeddings"
        )
        raise ValueError(
            f"the first {len(tokens):,} tokens have no scores, and cannot be read again; {remedy}"
        )
    policy = policy or tightkv.Policy(DEFAULT_POLICY, summaries=DEFAULT_SUMMARIES)
    options = batch.options | {"policy": policy, "budget": None, "max_bytes": None}
    reader = Batch(batch.layout, options, model=batch.model, is_named=True)
    prefill(batch.model, BatchCache(reader), tokens.tolist())
    sequence._native.adopt_scores(reader.rows.sequences[0]._native)
