"""The attention function that sends a TightCache's work to the core, and the rest to stock code."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from tightkv.transformers._batch import Batch
from tightkv.transformers._forward_pass import AttentionCall

_PREFIX = "tightkv+"

_Result = tuple[torch.Tensor, torch.Tensor | None]


def route_attention(config: PreTrainedConfig) -> None:
    """Switches a model from "sdpa" to "tightkv+sdpa", or from "eager" to "tightkv+eager".

    The switch is for good, not per pass, so that threads can share the model.
    """
    name = config._attn_implementation
    if name.startswith(_PREFIX):
        return
    if name not in _STOCK:
        raise ValueError(
            f"the model's attention is {name!r}, but TightCache works with "
            f'{" or ".join(map(repr, _STOCK))}; call model.set_attn_implementation("eager")'
        )
    config._attn_implementation = _PREFIX + name


def _attention(
    stock: Callable[..., _Result],
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    tightkv_batch: Batch | None = None,
    **options: Any,
) -> _Result:
    if tightkv_batch is None:
        return stock(module, query, key, value, attention_mask, **options)
    if options.get("dropout"):
        raise ValueError(
            f"attention dropout is {options['dropout']}, but TightCache has none; call model.eval()"
        )
    call = AttentionCall(
        module.layer_idx,
        query,
        key,
        value,
        options.get("scaling"),
        options.get("softcap"),
        options.get("s_aux"),
    )
    return tightkv_batch.attend_staged(call), None


def _eager_attention(module: torch.nn.Module, *args: Any, **kwargs: Any) -> _Result:
    # Eager attention is not registered anywhere: each architecture's file defines its own.
    files = (vars(sys.modules[cls.__module__]) for cls in type(module).__mro__)
    eager: Callable[..., _Result] = next(
        file["eager_attention_forward"] for file in files if "eager_attention_forward" in file
    )
    return eager(module, *args, **kwargs)


_STOCK: dict[str, tuple[Callable[..., _Result], Callable[..., Any]]] = {
    "sdpa": (sdpa_attention_forward, sdpa_mask),
    "eager": (_eager_attention, eager_mask),
}

for _name, (_stock_attention, _stock_mask) in _STOCK.items():
    AttentionInterface.register(_PREFIX + _name, partial(_attention, _stock_attention))
    AttentionMaskInterface.register(_PREFIX + _name, _stock_mask)
