"""A name for a model that changes whenever its keys and values could."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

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

_SAMPLES = 61  # Bytes of each tensor, for a glance.


class Fingerprint(NamedTuple):
    glance: object
    digest: bytes | None  # Of every weight, since a write to `.data` leaves no other trace.


def fingerprint(model: PreTrainedModel, *, reads_weights: bool = True) -> Fingerprint:
    """It has no digest if some weights are no plain tensors."""
    weights = dict(sorted(model.state_dict().items()))
    if not reads_weights or not all(map(_is_plain, weights.values())):
        return Fingerprint(glance(model), None)
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        digests = zip(weights, threads.map(tensor_digest, weights.values()), strict=True)
        whole = b"".join(f"{name} ".encode() + part for name, part in digests)
    return Fingerprint(glance(model), bytes_digest(whole))


def model_identity(model: PreTrainedModel, known: Fingerprint | None = None) -> str:
    """From the configuration, the adapters and every weight; empty if some are no plain tensors."""
    weights = (known and known.digest) or fingerprint(model).digest
    if weights is None:
        return ""
    settings = json.dumps(_departures(model.config), sort_keys=True, default=str)
    settings += "".join(_adapters(model))
    return f"{model.config.model_type}-{bytes_digest(weights + settings.encode()).hex()}"


def glance(model: PreTrainedModel) -> object:
    """Shows most changes to a model, in milliseconds."""
    return [(name, _sample(x)) for name, x in model.state_dict().items()], _adapters(model)


def counts_from_the_end(model: PreTrainedModel) -> bool:
    """Whether an adapter acts on the last tokens of each pass, as an activated LoRA does."""
    return any(x.get("alora_offsets") for module in model.modules() for x in _hooked(module))


def _adapters(model: PreTrainedModel) -> list[str]:
    """PEFT switches adapters without a change to any weight."""
    return [
        repr([getattr(module, name, None) for name in _ADAPTER_SWITCHES] + _hooked(module))
        for module in model.modules()
        if "_active_adapter" in vars(module)
    ]


def _hooked(module: torch.nn.Module) -> list[dict[str, Any]]:
    """PEFT passes a call's own settings in hooks."""
    return [hook.keywords for hook in module._forward_pre_hooks.values() if type(hook) is partial]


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
