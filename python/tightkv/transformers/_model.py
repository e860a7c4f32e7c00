"""What can be told of a model without running it."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

DTYPES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16"}

_MEDIA = ("image", "video", "audio")


def plain_model(model: Any) -> PreTrainedModel:
    """The model itself, from inside what `torch.compile` and PEFT put around it."""
    if hasattr(model, "_orig_mod"):
        return plain_model(model._orig_mod)
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise ValueError(
                f"the model has a {model.active_peft_config.peft_type} adapter, which feeds it "
                "tokens that the cache cannot see; use a stock cache"
            )
        return plain_model(model.get_base_model())
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"expected a Transformers PreTrainedModel, got {type(model).__name__}; "
            "pass the model itself, not its config"
        )
    return model


def check_runs_here(model: PreTrainedModel) -> None:
    for module in model.modules():
        offloaded = is_offloaded(module) and str(module._hf_hook.execution_device) == "cpu"  # type: ignore[union-attr]
        for parameter in () if offloaded else module.parameters(recurse=False):
            check_on_cpu("the model has weights", parameter)
    if model.dtype not in DTYPES:
        raise TypeError(
            f"the model is in {model.dtype}, expected one of {', '.join(DTYPES.values())}; "
            "call model.float()"
        )


def is_offloaded(module: torch.nn.Module) -> bool:
    """Whether Accelerate brings in its weights for each call, as from the disk."""
    return bool(getattr(vars(module).get("_hf_hook"), "offload", False))


def check_on_cpu(subject: str, tensor: torch.Tensor) -> None:
    if not tensor.is_cpu:
        raise ValueError(
            f"{subject} on {str(tensor.device)!r}, but TightCache runs only on the CPU; "
            "move the model and its input there, or use a stock cache"
        )


def input_names(model: torch.nn.Module) -> tuple[str, ...]:
    return _parameters(type(model).forward)[1:]


@cache
def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)


def text_config(model: PreTrainedModel) -> PreTrainedConfig:
    return model.config.get_text_config(decoder=True)


def position_limit(model: PreTrainedModel) -> int:
    """The number of positions that the model was trained on, or that a sequence can hold."""
    return int(getattr(text_config(model), "max_position_embeddings", None) or 2**31 - 1)


def placeholder_ids(model: PreTrainedModel) -> list[int]:
    """The tokens whose embeddings the model replaces with those of an image or a sound."""
    names = [f"{medium}_token_{kind}" for medium in _MEDIA for kind in ("id", "index")]
    return [id for name in names if isinstance(id := getattr(model.config, name, None), int)]
