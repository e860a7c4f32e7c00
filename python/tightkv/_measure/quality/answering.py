"""What a model says, or would say, after a cache's tokens. The cache stays as it was."""

from collections.abc import Sequence

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tightkv._measure.quality.stepping import stepping
from tightkv._measure.shares import TIMED_TOKENS
from tightkv._measure.timing import Stopwatch
from tightkv.transformers import TightCache
from tightkv.transformers._keyword import passing


def predictions(
    model: PreTrainedModel,
    cache: TightCache,
    prompt: list[int],
    continuation: list[int],
    lead: Sequence[int] = (),
) -> torch.Tensor:
    """Log-probabilities before each token of the continuation: [tokens, vocabulary].

    The answer starts with `lead`. It and the continuation are decoded, and the prompt is read.
    """
    ids, fork = torch.tensor([[*prompt, *lead, *continuation[:-1]]]), stepping(cache, len(prompt))
    logits = model(ids, logits_to_keep=len(continuation), **passing(fork)).logits
    log_probabilities: torch.Tensor = logits[0, -len(continuation) :].float().log_softmax(dim=-1)
    return log_probabilities


def chosen(log_probabilities: torch.Tensor, tokens: list[int]) -> list[bool]:
    """For each token, whether greedy decoding would choose it."""
    marks: list[bool] = (log_probabilities.argmax(dim=-1) == torch.tensor(tokens)).tolist()
    return marks


def greedy_answer(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    cache: TightCache,
    prompt: list[int],
    most: int,
) -> list[int]:
    """Up to and with the token that ends it."""
    configured = model.generation_config.eos_token_id
    ends = {tokenizer.eos_token_id, *(configured if isinstance(configured, list) else [configured])}
    fork, answer = cache.fork(), list[int]()
    while len(answer) < most and not ends.intersection(answer[-1:]):
        ids = torch.tensor([answer[-1:] or prompt])
        answer.append(int(model(ids, logits_to_keep=1, **passing(fork)).logits[0, -1].argmax()))
    return answer


def decoding_speed(model: PreTrainedModel, cache: TightCache, prompt: list[int]) -> float:
    """Tokens a second, greedily after the prompt, and on past the end of the answer."""
    fork, ids, watch = cache.fork(), torch.tensor([prompt]), Stopwatch()
    ids = model(ids, logits_to_keep=1, **passing(fork)).logits.argmax(-1)[:, -1:]
    with watch:
        for _ in range(TIMED_TOKENS):
            ids = model(ids, **passing(fork)).logits.argmax(-1)
    return TIMED_TOKENS / watch.seconds
