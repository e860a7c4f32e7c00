"""Tells when a document lacks the answer, for the default model.

Told that an answer may be missing, so small a model also declines those that are there. So it is
told otherwise, and asked about the question first. docs/quality.md has the measurements.
"""

import torch

from tightkv._measure.quality.answering import predictions
from tightkv.transformers import Context, Conversation

DECLINING = "The document does not say."

_CHECK = "Does the document above contain the answer to this question?\n{}\nAnswer yes or no."
_OPENING = "The document does not"
_OPENING_WEIGHT = 0.5


@torch.no_grad()
def lacks_answer(asked: Context | Conversation, question: str) -> bool:
    """By the log-odds of "No" to the check, and the log-probability of a reply that declines."""
    context = asked if isinstance(asked, Context) else asked._context
    no, yes, opening = map(context._chat.plain, ("No", "Yes", _OPENING))

    def predicted(text: str, reply: list[int]) -> torch.Tensor:
        prompt = asked._prompt(text)
        cache = asked._fork_for(prompt)
        return predictions(context._model, cache, prompt[cache.get_seq_length() :], reply)

    room = context._room(asked._prompt(_CHECK.format(question)))
    if not question.strip() or (room is not None and room < 1):
        return False
    first = predicted(_CHECK.format(question), no)[0]
    declines = predicted(question, opening)[range(len(opening)), opening].sum()
    return bool(first[no[0]] - first[yes[0]] + _OPENING_WEIGHT * declines > 0)
