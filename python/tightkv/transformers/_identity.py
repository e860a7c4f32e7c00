"""A name for a model that changes whenever its keys and values could."""

import json
import weakref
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

# Bytes of each tensor that are looked at every time, since writing to `.data` leaves no trace.
_SAMPLES = 61

# For each model, what its weights looked like when they were last read, and their digest.
_known: weakref.WeakKeyDictionary[PreTrainedModel, tuple[object, bytes]] = (
    weakref.WeakKeyDictionary()
)


def model_identity(model: PreTrainedModel) -> str:
    """From the configuration and every weight; empty if some are not plain tensors."""
    weights = model.state_dict()
    if any(type(tensor) is not torch.Tensor or tensor.is_quantized for tensor in weights.values()):
        return ""
    glance = [(name, *_glance(tensor)) for name, tensor in weights.items()]
    if model not in _known or _known[model][0] != glance:
        parts = [
            f"{name} {tensor.dtype} {list(tensor.shape)} ".encode() + digest(_bytes(tensor))
            for name, tensor in sorted(weights.items())
        ]
        _known[model] = glance, _digest(b"".join(parts))
    configuration = json.dumps(_departures(model.config), sort_keys=True, default=str)
    return f"{model.config.model_type}-{_digest(_known[model][1] + configuration.encode()).hex()}"


def _departures(config: PreTrainedConfig) -> dict[str, Any]:
    """What differs from the defaults, so that a field that Transformers adds changes nothing."""
    defaults = type(config)().to_dict()
    return {
        name: _departures(getattr(config, name)) if name in config.sub_configs else value
        for name, value in config.to_dict().items()
        if not name.startswith("_") and name not in _INCIDENTAL and value != defaults.get(name)
    }


def _glance(tensor: torch.Tensor) -> tuple[object, ...]:
    edits = None if tensor.is_inference() else tensor._version
    data = _bytes(tensor)
    return tensor.data_ptr(), tensor.shape, edits, data[:: len(data) // _SAMPLES | 1].tobytes()


def _bytes(tensor: torch.Tensor) -> NDArray[np.uint8]:
    return tensor.contiguous().view(-1).view(torch.uint8).numpy()


def _digest(data: bytes) -> bytes:
    return digest(np.frombuffer(data, np.uint8))
