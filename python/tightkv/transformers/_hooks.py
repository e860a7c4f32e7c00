"""Shows a TightCache what `update` cannot: the tokens, the padding, and the two ends of a call.

The model and its configuration are never changed. A few methods of its class are wrapped, and a
call without a TightCache goes straight on. `generate` itself is not among them: in
`model.generate(ids, cache=TightCache(model))`, Python has looked it up before the cache exists.
"""

from types import MethodType
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedModel

from tightkv.transformers._batch import Batch, find_batch
from tightkv.transformers._generation import decode, prepare_inputs
from tightkv.transformers._keyword import keyword_in
from tightkv.transformers._model import input_names
from tightkv.transformers._passes import run_pass
from tightkv.transformers._reuse import put
from tightkv.transformers._routing import Function, wrap_once


def install_hooks(model_class: type, base_class: type) -> None:
    for owner in (model_class, base_class):
        wrap_once(owner, "forward", _forward)
    if not issubclass(model_class, GenerationMixin):
        return
    for method in ("_sample", "_beam_search", "_assisted_decoding"):
        wrap_once(model_class, method, _decode)
    wrap_once(model_class, "prepare_inputs_for_generation", _prepare_inputs)
    wrap_once(model_class, "_prepare_position_ids_for_generation", _prepare_positions)


def hook_offloaded(model: PreTrainedModel) -> None:
    """Accelerate, which brings in offloaded weights, holds on to `forward` as it was at first."""
    for module in (model, model.base_model):
        held = getattr(vars(module).get("_old_forward"), "__func__", None)
        if held is getattr(type(module).forward, "__wrapped__", False):
            vars(module)["_old_forward"] = MethodType(type(module).forward, module)


def _forward(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    batch = find_batch(*args, *kwargs.values())
    if batch is None:
        return original(*args, **kwargs)
    return _pass(batch, original, *args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _pass(batch: Batch, forward: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    batch.claim(model)
    with batch.calling():
        if batch.call.forward_pass is not None:  # The model, in a pass, calls its base.
            return forward(model, *args, **kwargs)
        inputs = dict(zip(input_names(model), args, strict=False), **kwargs)
        output = run_pass(batch, forward, model, inputs | {"use_cache": True})
        # `generate` stores a prompt's last tokens while they are still exact.
        prompt, generates = batch.call.prompt, batch.call.missing_ids is not None
        if generates and prompt is not None and batch.seen == prompt.shape[1]:
            put(batch)
    return output


def _decode(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    batch = find_batch(*kwargs.values())
    return original(*args, **kwargs) if batch is None else decode(batch, original, *args, **kwargs)


def _prepare_inputs(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    batch = find_batch(*kwargs.values())
    if batch is None or len(args) != 2:
        return original(*args, **kwargs)
    return prepare_inputs(batch, original, *args, **kwargs)


def _prepare_positions(
    original: Function, model: PreTrainedModel, inputs_tensor: Any, model_kwargs: dict[str, Any]
) -> Any:
    """As for an empty cache: what this one holds may not be the start of the prompt."""
    if find_batch(*model_kwargs.values()) is not None:
        model_kwargs = model_kwargs | {keyword_in(model_kwargs): None}
    return original(model, inputs_tensor, model_kwargs)
