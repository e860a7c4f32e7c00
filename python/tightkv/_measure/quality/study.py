"""A whole evaluation: checks everything first, since the measurements take minutes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tightkv._measure.quality.kl import KlMethod, KlResult, kl_windows, measure_kl
from tightkv._measure.quality.questions import Task
from tightkv._measure.quality.recall import (
    RecallMethod,
    RecallResult,
    make_haystacks,
    measure_recall,
)
from tightkv._measure.quality.setting import Setting, full_cache
from tightkv._measure.quality.tasks import TaskMethod, TaskResult, make_readings, measure_tasks
from tightkv.transformers import TightCache
from tightkv.transformers._documents.chat import ChatFormat


@dataclass(frozen=True)
class Findings:
    model: str
    dtype: str
    kl_method: KlMethod | None
    recall_method: RecallMethod | None
    task_method: TaskMethod | None
    kl: list[KlResult]
    recall: list[RecallResult]  # The full cache's comes first, here and below.
    tasks: list[TaskResult]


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
        task_method: TaskMethod | None,
        tasks: Sequence[Task],
    ) -> None:
        for setting in settings:
            TightCache(model, **setting.cache_keywords())
        self._model = model
        self._tokenizer = tokenizer
        self._settings = settings
        self._kl = kl
        self._recall = recall
        self._task_method = task_method
        self._windows = kl_windows(model, tokenizer, text, kl) if kl else []
        self._haystacks = make_haystacks(model, tokenizer, text, recall) if recall else []
        self._readings = []
        if task_method:
            chat = ChatFormat(tokenizer, task_method.system)
            self._readings = make_readings(model, chat, tasks, task_method.question_first)

    @property
    def steps(self) -> int:
        settings, contexts = len(self._settings), len(self._haystacks) + len(self._readings)
        return len(self._windows) * settings + contexts * (settings + 1)

    def run(self, on_step: Callable[[], None] = lambda: None) -> Findings:
        model, tokenizer = self._model, self._tokenizer
        kl, recall, tasks = [], [], []
        if self._kl:
            per_call, scored = self._kl.tokens_per_call, self._kl.scored
            kl = measure_kl(
                model, tokenizer, self._windows, self._settings, per_call, on_step, scored
            )
        settings = [full_cache(model), *self._settings]
        if self._recall:
            recall = measure_recall(
                model, tokenizer, self._haystacks, settings, self._recall.free_answers, on_step
            )
        if self._readings:
            tasks = measure_tasks(model, tokenizer, self._readings, settings, on_step)
        name, dtype = str(model.name_or_path), str(model.dtype).removeprefix("torch.")
        return Findings(name, dtype, self._kl, self._recall, self._task_method, kl, recall, tasks)
