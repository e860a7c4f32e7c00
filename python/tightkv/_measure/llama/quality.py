"""How far each cache moves a model's predictions from those of llama.cpp's float16 cache."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tightkv._measure.llama.caches import F16, F16_UNFUSED, Q4_0, Q8_0, tight
from tightkv._measure.llama.process import Process, started
from tightkv._measure.llama.rows import Measure, Row
from tightkv._measure.llama.session import Session

_BATCH = 64
_RESTORES = 8
_SHIFTS = 12
_FEWEST_TOKENS = 2 * (max(_RESTORES, _SHIFTS) + 1) * _BATCH
_RESTORED = replace(tight("int4"), name=f"tightkv int4, restored {_RESTORES} times")
# Float16 without flash attention differs only in rounding, so it shows the floor.
_STOCK = (F16, F16_UNFUSED, Q8_0, Q4_0)
_UNDER_TYPES = [
    replace(tight(format), name=f"tightkv {format}, -ctk {type}", type=type)
    for format, type in [("int8", "q8_0"), ("int4", "q4_0")]
]
_SHIFTED_KINDS = [
    replace(kind, name=f"{kind.name}, shifted {_SHIFTS} times") for kind in (F16, tight("int4"))
]


def divergences(
    model: Path,
    threads: int,
    text: str,
    length: int,
    note: Callable[[str], None],
    formats: Sequence[str],
) -> list[Row]:
    """Over the second half of the text's first `length` tokens, as llama-perplexity scores."""
    variants = [kind for kind in [*_UNDER_TYPES, _RESTORED] if kind.format in formats]
    kinds = [*_STOCK, *map(tight, formats), *variants]
    with started(model, kinds, threads) as processes:
        reference = processes[0]
        tokens = reference.call(Session.encode, text)
        tokens = tokens[: min(length, reference.call(Session.trained_length))]
        if len(tokens) < _FEWEST_TOKENS:
            raise ValueError(
                f"only {len(tokens):,} tokens can be read, and {_FEWEST_TOKENS:,} are "
                "needed; give a longer --text, more --tokens, or a model with a longer context"
            )
        rows = _compare(processes, tokens, note)
        if "int4" not in formats or not reference.call(Session.can_shift):
            return rows
    # A shift changes the predictions themselves, so these have a reference that is shifted too.
    with started(model, _SHIFTED_KINDS, threads) as processes:
        return rows + _compare(processes, tokens, note)


def _compare(processes: list[Process], tokens: list[int], note: Callable[[str], None]) -> list[Row]:
    """The first process is the reference."""
    reference, *others = processes
    batches = [tokens[start : start + _BATCH] for start in range(0, len(tokens), _BATCH)]
    half = len(batches) // 2
    for process in processes:
        process.call(Session.open, len(tokens))
        process.call(Session.read, batches[0])
        process.check_cache()
    for process in processes:
        for index in range(1, half):
            process.call(Session.read, batches[index])
            # A batch follows each of these, so that llama.cpp carries each out by itself.
            if process.kind == _RESTORED and index >= half - _RESTORES:
                process.call(Session.save_and_restore)
            if process.kind in _SHIFTED_KINDS and index >= half - _SHIFTS:
                process.call(Session.shift, keep=4, drop=16)

    totals = dict.fromkeys(others, 0.0)
    for batch in batches[half:]:
        expected = log_softmax(reference.call(Session.logits, batch))
        probabilities = np.exp(expected)
        for process in others:
            found = log_softmax(process.call(Session.logits, batch))
            totals[process] += float((probabilities * (expected - found)).sum())
    for process in others:
        for line in process.check_cache():
            note(line)
    scored = len(tokens) - half * _BATCH
    return [
        Row(Measure.KL, len(tokens), p.kind.name, total / scored) for p, total in totals.items()
    ]


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    # A model may rule a token out with -inf, which would make its term NaN.
    result = np.maximum(logits, -1e9, dtype=np.float64)
    result -= result.max(axis=-1, keepdims=True)
    result -= np.log(np.exp(result).sum(axis=-1, keepdims=True))
    return result
