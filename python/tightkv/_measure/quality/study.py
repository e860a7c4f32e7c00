"""A whole evaluation: checks everything first, since the measurements take minutes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tightkv._measure.quality.kl import KlMethod, KlResult, kl_windows, measure_kl
from tightkv._measure.quality.recall import (
    RecallMethod,
    RecallResult,
    make_haystacks,
    measure_recall,
)
from tightkv._measure.quality.setting import Setting, full_cache
from tightkv.transformers import TightCache


@dataclass(frozen=True)
class Findings:
    model: str
    dtype: str
    kl_method: KlMethod | None
    recall_method: RecallMethod | None
    kl: list[KlResult]
    recall: list[RecallResult]  # The full cache's comes first.


class Study:
    """A measurement whose method is None is skipped."""

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        text: str,
        settings: Sequence[Setting],
        kl: KlMethod | None,
        recall: RecallMethod | None,
    ) -> None:
        for setting in settings:
            TightCache(model, **setting.cache_keywords())
        self._model = model
        self._tokenizer = tokenizer
        self._settings = settings
        self._kl = kl
        self._recall = recall
        self._windows = kl_windows(model, tokenizer, text, kl) if kl else []
        self._haystacks = make_haystacks(model, tokenizer, text, recall) if recall else []

    @property
    def steps(self) -> int:
        settings = len(self._settings)
        return len(self._windows) * settings + len(self._haystacks) * (settings + 1)

    def run(self, on_step: Callable[[], None] = lambda: None) -> Findings:
        model, tokenizer = self._model, self._tokenizer
        kl, recall = [], []
        if self._kl:
            kl = measure_kl(
                model, tokenizer, self._windows, self._settings, self._kl.tokens_per_call, on_step
            )
        if self._recall:
            settings = [full_cache(model), *self._settings]
            recall = measure_recall(
                model, tokenizer, self._haystacks, settings, self._recall.free_answers, on_step
            )
        dtype = str(model.dtype).removeprefix("torch.")
        return Findings(str(model.name_or_path), dtype, self._kl, self._recall, kl, recall)
