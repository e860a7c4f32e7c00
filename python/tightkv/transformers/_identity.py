"""A name for a model that changes whenever its keys and values could."""

import json
import weakref
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedConfig, PreTrainedModel

from tightkv._core import digest

# Where a model came from, and how it is run, make no difference to what it computes.
_INCIDENTAL = {
    "architectures",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "pad_token_id",
    "transformers_version",
    "use_cache",
}

_ADAPTER_SWITCHES = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")

# Bytes of each tensor that are looked at every time, since writing to `.data` leaves no trace.
_SAMPLES = 61

# For each model, what its weights looked like when they were last read, and their digest.
_known: weakref.WeakKeyDictionary[PreTrainedModel, tuple[object, bytes]] = (
    weakref.WeakKeyDictionary()
)


def model_identity(model: PreTrainedModel) -> str:
    """From the configuration, the adapters and every weight; empty if some are no plain tensors."""
    weights = model.state_dict()
    if not all(map(_is_plain, weights.values())):
        return ""
    now = glance(model)
    if model not in _known or _known[model][0] != now:
        parts = [f"{name} ".encode() + tensor_digest(x) for name, x in sorted(weights.items())]
        _known[model] = now, bytes_digest(b"".join(parts))
    settings = json.dumps(_departures(model.config), sort_keys=True, default=str)
    settings += "".join(_adapters(model))
    return f"{model.config.model_type}-{bytes_digest(_known[model][1] + settings.encode()).hex()}"


def glance(model: PreTrainedModel) -> object:
    """Equal to an earlier one while the identity is, and found without reading the weights."""
    return [(name, _sample(x)) for name, x in model.state_dict().items()], _adapters(model)


def _adapters(model: PreTrainedModel) -> list[str]:
    """PEFT switches adapters without a change to any weight. It passes a call's own in hooks."""
    return [
        repr(
            [getattr(module, name, None) for name in _ADAPTER_SWITCHES]
            + [
                hook.keywords
                for hook in module._forward_pre_hooks.values()
                if type(hook) is partial
            ]
        )
        for module in model.modules()
        if "_active_adapter" in vars(module)
    ]


def _is_plain(tensor: Any) -> bool:
    return type(tensor) is torch.Tensor and not tensor.is_quantized and tensor.is_cpu


def _departures(config: PreTrainedConfig) -> dict[str, Any]:
    """What differs from the defaults, so that a field that Transformers adds changes nothing."""
    defaults = type(config)().to_dict()
    return {
        name: _departures(getattr(config, name)) if name in config.sub_configs and value else value
        for name, value in config.to_dict().items()
        if not name.startswith("_") and name not in _INCIDENTAL and value != defaults.get(name)
    }


def _sample(tensor: torch.Tensor) -> object:
    if not _is_plain(tensor):
        return None
    edits = None if tensor.is_inference() else tensor._version
    data = _bytes(tensor)
    return tensor.data_ptr(), tensor.shape, edits, data[:: len(data) // _SAMPLES | 1].tobytes()


def _bytes(tensor: torch.Tensor) -> NDArray[np.uint8]:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy()


def tensor_digest(tensor: torch.Tensor) -> bytes:
    return f"{tensor.dtype} {list(tensor.shape)} ".encode() + digest(_bytes(tensor.detach()))


def bytes_digest(data: bytes) -> bytes:
    return digest(np.frombuffer(data, np.uint8))
