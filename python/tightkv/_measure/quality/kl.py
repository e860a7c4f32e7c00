"""How far a cache moves the model's predictions: KL(stock cache || this cache) per token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tightkv._measure.quality.setting import Setting, float16_bytes
from tightkv._measure.quality.stepping import stepping
from tightkv._measure.quality.thinning import compressed, own_bytes
from tightkv.transformers import TightCache
from tightkv.transformers._documents.chat import ChatFormat
from tightkv.transformers._keyword import passing
from tightkv.transformers._model import position_limit

_WINDOW_SPACING = 3  # In window lengths, so that windows fall in different articles.


@dataclass(frozen=True)
class KlMethod:
    """The end of each window is scored. A setting that keeps a fraction evicts just before."""

    windows: int = 4
    tokens: int = 2048
    tokens_per_call: int = 64
    scored: int | None = None  # Tokens; by default half of a window.


@dataclass(frozen=True)
class KlResult:
    setting: Setting
    mean: float  # In nats, like the next two.
    median: float
    p99: float
    same_top_token: float  # The fraction of positions.
    bytes: int  # Where scoring starts if the setting evicts, else at a window's end.
    float16_bytes: int


def kl_windows(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str, method: KlMethod
) -> list[torch.Tensor]:
    """The stretches of tokens to measure on."""
    if not 2 <= method.tokens <= position_limit(model):
        raise ValueError(
            f"KL windows have {method.tokens:,} tokens, expected from 2 to the model's "
            f"{position_limit(model):,}; set --kl-tokens"
        )
    if method.scored is not None and method.scored >= method.tokens:
        raise ValueError(
            f"{method.scored:,} tokens are to be scored in windows of {method.tokens:,}, expected "
            "fewer; lower --kl-scored"
        )
    tokens = torch.tensor(tokenizer.encode(text, add_special_tokens=False, verbose=False))
    needed = method.windows * method.tokens
    if len(tokens) < needed:
        raise ValueError(
            f"the text has {len(tokens):,} tokens, but KL needs {needed:,}; "
            "give a longer one, or lower --kl-windows or --kl-tokens"
        )
    widest_step = (len(tokens) - method.tokens) // max(1, method.windows - 1)
    step = max(1, min(_WINDOW_SPACING * method.tokens, widest_step))
    return list(tokens.unfold(0, method.tokens, step)[: method.windows])


@torch.no_grad()
def measure_kl(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    windows: Sequence[torch.Tensor],
    settings: Sequence[Setting],
    tokens_per_call: int,
    on_step: Callable[[], None] = lambda: None,
    scored: int | None = None,
) -> list[KlResult]:
    """`on_step` is called once for each window and setting."""
    chat = ChatFormat(tokenizer)
    runs: dict[str, list[_Run]] = {setting.label: [] for setting in settings}
    for window in windows:
        count = scored or len(window) // 2
        logits = model(window[None], logits_to_keep=count, use_cache=False).logits
        stock = logits[0].float().log_softmax(dim=-1)
        read = partial(_read, model, window[:-count], tokens_per_call)
        for setting, cache in compressed(model, chat, settings, read):
            runs[setting.label].append(_run(model, cache, window, stock, setting, tokens_per_call))
            on_step()
    return [_summarize(model, setting, runs[setting.label]) for setting in settings]


def _read(model: PreTrainedModel, tokens: torch.Tensor, per_call: int, cache: TightCache) -> None:
    for ids in tokens.split(per_call):
        model.base_model(input_ids=ids[None], **passing(cache))


@dataclass(frozen=True)
class _Run:
    divergences: torch.Tensor  # [positions scored]
    same_top_token: torch.Tensor
    bytes: int
    tokens: int  # Seen when `bytes` was taken.


def _run(
    model: PreTrainedModel,
    cache: TightCache,
    window: torch.Tensor,
    stock: torch.Tensor,
    setting: Setting,
    tokens_per_call: int,
) -> _Run:
    scored = window[-len(stock) :]
    size = (own_bytes(cache), len(window) - len(scored)) if setting.keep < 1 else None
    divergences, same, cache = [], [], stepping(cache)
    calls = zip(scored.split(tokens_per_call), stock.split(tokens_per_call), strict=True)
    for ids, expected in calls:
        actual = model(ids[None], **passing(cache)).logits[0].float().log_softmax(dim=-1)
        divergences.append(divergence(expected, actual))
        same.append(expected.argmax(dim=-1) == actual.argmax(dim=-1))
    size = size or (own_bytes(cache), len(window))
    return _Run(torch.cat(divergences), torch.cat(same), *size)


def divergence(expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    """KL at each position, from log-probabilities of [positions, vocabulary]."""
    # p * (r - 1 - log r) with r = q / p sums to the KL. Unlike p * -log r it has no negative
    # terms, so float32's rounding of the two normalisers does not swamp a KL near 1e-6.
    log_ratio = (actual - expected).double()
    return (expected.double().exp() * (log_ratio.expm1() - log_ratio)).sum(dim=-1)


def _summarize(model: PreTrainedModel, setting: Setting, runs: list[_Run]) -> KlResult:
    divergences = torch.cat([run.divergences for run in runs])
    return KlResult(
        setting,
        mean=divergences.mean().item(),
        median=divergences.median().item(),
        p99=divergences.quantile(0.99).item(),
        same_top_token=torch.cat([run.same_top_token for run in runs]).float().mean().item(),
        bytes=sum(run.bytes for run in runs) // len(runs),
        float16_bytes=float16_bytes(model, runs[0].tokens),
    )
