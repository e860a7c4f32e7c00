"""What a layer asks of attention, in the core's terms."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers.utils.generic import TransformersKwargs

from tightkv.transformers._layout import AttentionLayer

# Arguments that are honoured, or that reach attention only because models pass everything on.
# The window is taken from the mask. Lengths of packed sequences are left out, and so refused.
_KNOWN = {
    *("scaling", "softcap", "s_aux", "sliding_window"),
    *("cache", "past_key_values", "use_cache", "cache_position", "position_ids", "return_dict"),
    *(
        "tokenizer",
        "assistant_tokenizer",
        "labels",
        "logits_to_keep",
        "token_type_ids",
        "mm_token_type_ids",
    ),
    *(name for name in TransformersKwargs.__optional_keys__ if name.startswith(("output", "num"))),
} - {"output_attentions"}

# Arguments that have one harmless value, and what to say of any other.
_FIXED = {
    "dropout": (0, "TightCache has no dropout; call model.eval()"),
    "is_causal": (True, "TightCache is always causal; use a stock cache"),
    "output_attentions": (False, "TightCache never forms the attention weights; use a stock cache"),
}


@dataclass(slots=True)
class AttentionCall:
    """The tensors are [rows, heads, new tokens, dim]. There may be queries for only the last."""

    layer: int  # Of the core.
    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    scale: float
    softcap: float | None
    sink_logits: torch.Tensor | None
    module: Any  # The model's attention.


def check_arguments(index: int, options: Mapping[str, Any], inputs: Collection[str]) -> None:
    """`inputs` are the names that the model's own `forward` takes, and so has dealt with."""
    for name in options.keys() - _KNOWN:
        value = options[name]
        if name in _FIXED:
            check_fixed(name, value, f"layer {index}'s ")
        elif value is not None and name not in inputs:
            raise ValueError(
                f"layer {index}'s attention is given {name!r}, which TightCache does not know; "
                "leave it out, or use a stock cache"
            )


def check_fixed(name: str, value: Any, owner: str = "") -> None:
    harmless, advice = _FIXED[name]
    if value is not None and value != harmless:
        raise ValueError(f"{owner}{name} is {value}, but {advice}")


def expansion(module: Any, heads: int, key_dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """What latent attention multiplies a latent by for keys and for values: [heads, dim, rank]."""
    expand = module.kv_b_proj
    if type(expand) is torch.nn.Linear and expand.weight.is_cpu:
        weight = expand.weight
    else:  # It has an adapter, or is quantized or offloaded.
        weight = expand(torch.eye(expand.in_features, dtype=module.kv_a_layernorm.weight.dtype)).T
    weight = weight.unflatten(0, (heads, -1))
    return weight[:, :key_dim], weight[:, key_dim:]


def core_tensors(
    layer: AttentionLayer,
    module: Any,
    queries: torch.Tensor,
    stored: tuple[torch.Tensor, torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Queries, keys and values as the core takes them, and any matrix that its output needs.

    Latent attention runs on the latent, as one wide head, so its expansion moves to the queries
    and to the output. That takes a small part of the memory that the expanded heads would.
    """
    keys, values = stored
    to_values = None
    if layer.latent:
        latent, turning = stored
        still = queries.shape[-1] - turning.shape[-1]
        to_keys, to_values = expansion(module, queries.shape[1], still)
        absorbed = torch.einsum("bhtd,hdr->bhtr", queries[..., :still], to_keys)
        queries = torch.cat([absorbed, queries[..., still:]], -1)
        keys, values = torch.cat([latent, turning], -1), latent
    if layer.roll:
        queries, keys = queries.roll(layer.roll, -1), keys.roll(layer.roll, -1)
    return queries, keys, values, to_values


def visible(mask: torch.Tensor) -> torch.Tensor:
    """[rows, queries, keys], from a mask of booleans or of additive floats."""
    if mask.dtype != torch.bool:
        if ((mask != 0) & (mask > torch.finfo(mask.dtype).min / 2)).any():
            raise NotImplementedError("adds a bias to its logits, as ALiBi does")
        mask = mask == 0
    if mask.ndim != 4 or (mask != mask[:, :1]).any():
        raise NotImplementedError("has a mask for each head")
    return mask[:, 0]


def logits(call: AttentionCall, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """[heads, queries, keys] in float32, from [heads, queries, dim] and [KV heads, keys, dim]."""
    grouped = queries.float().reshape(len(keys), -1, queries.shape[-1])
    scaled = (grouped @ keys.float().mT * call.scale).view(*queries.shape[:2], -1)
    return scaled if call.softcap is None else call.softcap * torch.tanh(scaled / call.softcap)
