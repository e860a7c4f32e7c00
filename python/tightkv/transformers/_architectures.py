"""Which models can use a TightCache, and the cache options that a model implies."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

import tightkv

_DTYPES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}

# These change their frequencies as the sequence grows, so no one `Rope` describes their keys.
_CHANGING_ROPE_TYPES = ("dynamic", "longrope")


def _no_window(config: PreTrainedConfig) -> list[int | None]:
    return [None for _ in range(config.num_hidden_layers)]


def _one_window(config: PreTrainedConfig) -> list[int | None]:
    return [config.sliding_window for _ in range(config.num_hidden_layers)]


def _window_by_layer_type(config: PreTrainedConfig) -> list[int | None]:
    windows = {"full_attention": None, "sliding_attention": config.sliding_window}
    return [windows[layer_type] for layer_type in config.layer_types]


# Every entry is tested against the stock cache. Others cannot be assumed to work: some compute on
# the keys that a cache returns, and some keep their attention pattern only in a mask.
ARCHITECTURES: dict[str, Callable[[PreTrainedConfig], list[int | None]]] = {
    "gemma": _no_window,
    "gemma2": _window_by_layer_type,
    "gemma3": _window_by_layer_type,
    "gemma3_text": _window_by_layer_type,
    "gpt2": _no_window,
    "gpt_oss": _window_by_layer_type,
    "granite": _no_window,
    "llama": _no_window,
    "mistral": _one_window,
    "mixtral": _one_window,
    "olmo2": _no_window,
    "phi3": _one_window,
    "qwen2": _window_by_layer_type,
    "qwen3": _window_by_layer_type,
    "qwen3_moe": _one_window,
}


def text_config(model: PreTrainedModel) -> PreTrainedConfig:
    return model.config.get_text_config(decoder=True)


def position_limit(model: PreTrainedModel) -> int:
    """The number of positions that the model was trained on."""
    return int(text_config(model).max_position_embeddings)


def check_supported(model: PreTrainedModel) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"expected a Transformers PreTrainedModel, got {type(model).__name__}; "
            "pass the model itself, not its config or a wrapper"
        )
    model_type, config = model.config.model_type, text_config(model)
    _check_model_type(model_type)
    for setting in ("add_cross_attention", "use_bidirectional_attention"):
        if getattr(config, setting, False):
            raise ValueError(
                f"this {model_type!r} model has {setting}=True, but TightCache computes only "
                "causal self-attention; use a stock cache"
            )
    for parameter in model.parameters():
        if parameter.device.type != "cpu":
            raise ValueError(
                f"the model has weights on {str(parameter.device)!r}, but TightCache runs only on "
                'the CPU, not on a GPU; call model.to("cpu"), or use a stock cache'
            )
    if model.dtype not in _DTYPES:
        raise TypeError(
            f"the model is in {model.dtype}, expected one of {', '.join(_DTYPES.values())}; "
            "call model.float()"
        )


def _check_model_type(model_type: str) -> None:
    if model_type not in ARCHITECTURES:
        raise ValueError(
            f"TightCache does not support {model_type!r} models, only {', '.join(ARCHITECTURES)}. "
            "Others may compute on what the cache returns, or attend in a pattern that only "
            "their mask describes; use a stock cache"
        )


def shape_options(model_config: PreTrainedConfig) -> dict[str, Any]:
    """The keywords for `tightkv.Cache` that follow from a model's configuration alone."""
    _check_model_type(model_config.model_type)
    config = model_config.get_text_config(decoder=True)
    heads = config.num_attention_heads
    return {
        "layers": config.num_hidden_layers,
        "kv_heads": getattr(config, "num_key_value_heads", None) or heads,
        "head_dim": getattr(config, "head_dim", None) or config.hidden_size // heads,
        "window": ARCHITECTURES[model_config.model_type](config),
    }


def cache_options(model: PreTrainedModel, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for `tightkv.Cache`: what the model implies, then `overrides`."""
    keeps_own_dtype = model.dtype == torch.bfloat16 or overrides.get("format") == "exact"
    return {
        **shape_options(model.config),
        "dtype": _DTYPES[model.dtype] if keeps_own_dtype else "float16",
        "rope": _ropes(model),
        **overrides,
    }


def changing_rope_type(model: PreTrainedModel) -> str | None:
    """The name of the model's RoPE, if its frequencies depend on the sequence's length."""
    rope_type = getattr(_rotary_embedding(model), "rope_type", None)
    rope_types = rope_type.values() if isinstance(rope_type, dict) else [rope_type]
    return next((name for name in rope_types if name in _CHANGING_ROPE_TYPES), None)


def _rotary_embedding(model: PreTrainedModel) -> torch.nn.Module | None:
    return getattr(model.get_decoder(), "rotary_emb", None)


def _ropes(model: PreTrainedModel) -> tightkv.Rope | list[tightkv.Rope] | None:
    # The model's buffers, not its config: `model.to(dtype)` rounds the frequencies in use.
    rotary = _rotary_embedding(model)
    if rotary is None or changing_rope_type(model):
        return None

    def rope(buffer: str) -> tightkv.Rope:
        return tightkv.Rope(rotary.get_buffer(buffer).float().numpy())

    if hasattr(rotary, "inv_freq"):
        return rope("inv_freq")
    return [rope(f"{layer_type}_inv_freq") for layer_type in text_config(model).layer_types]
