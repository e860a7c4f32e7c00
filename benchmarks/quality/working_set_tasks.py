"""RULER, or a file of questions, with a working set, against int4 that reads everything.

`tightkv eval` also reads each prompt into a full cache and times decoding, which takes three times
as long.
"""

import argparse
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

from tightkv._cli._model import load_model
from tightkv._measure.quality.answering import greedy_answer
from tightkv._measure.quality.questions import parse_questions
from tightkv._measure.quality.ruler import RulerMethod, ruler_tasks
from tightkv._measure.quality.setting import Setting
from tightkv._measure.quality.tasks import make_readings
from tightkv._measure.quality.thinning import compressed
from tightkv.transformers._documents.chat import ChatFormat
from tightkv.transformers._prefill import prefill

ANSWER_TOKENS = 48


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", type=Path, help="a text for RULER's filler, or a .jsonl file of questions")
    add("--model", default="ibm-granite/granite-4.0-350m")
    add("--tokens", type=int, default=16000)
    add("--samples", type=int, default=1, help="of each task")
    add("--system", help="a system prompt")
    add("--working-set", type=float, default=0.1)
    arguments = parser.parse_args()
    model, tokenizer = load_model(arguments.model, "auto")
    chat = ChatFormat(tokenizer, arguments.system)
    method = RulerMethod(arguments.tokens, arguments.samples, 0)
    text = arguments.file.read_text(encoding="utf-8")
    if arguments.file.suffix == ".jsonl":
        tasks = parse_questions(text, str(arguments.file), ANSWER_TOKENS)
    else:
        tasks = ruler_tasks(chat, text, method)
    settings = [Setting("int4", working_set=share) for share in (1, arguments.working_set)]
    scores: list[list[float]] = []
    for reading in make_readings(model, chat, tasks, question_first=False):
        read = partial(prefill, model, tokens=reading.tokens)
        caches = [cache for _, cache in compressed(model, chat, settings, read)]
        for question, prompt in reading.questions:
            most = question.answer_tokens
            answers = [greedy_answer(model, tokenizer, cache, prompt, most) for cache in caches]
            scores.append([100 * question.mark(str(tokenizer.decode(each))) for each in answers])
            print(reading.task, *(f"{score:.0f}" for score in scores[-1]), sep="\t", flush=True)
    print("Mean", *(f"{fmean(column):.1f}" for column in zip(*scores, strict=True)), sep="\t")


if __name__ == "__main__":
    main()
