"""Shows a TightCache what `update` cannot: the tokens, the padding, and the two ends of a call.

The model and its configuration are never changed. A few methods of its class are wrapped, and a
call without a TightCache goes straight on. `generate` itself is not among them: in
`model.generate(ids, cache=TightCache(model))`, Python has looked it up before the cache exists.
"""

from typing import Any

from transformers import PreTrainedModel

from tightkv.transformers._batch import find_batch
from tightkv.transformers._generation import decode, prepare_inputs
from tightkv.transformers._keyword import keyword_in
from tightkv.transformers._passes import run_pass
from tightkv.transformers._routing import Function, wrap_once


def install_hooks(model_class: type, base_class: type) -> None:
    for owner in (model_class, base_class):
        wrap_once(owner, "forward", _forward)
    for method in ("_sample", "_beam_search", "_assisted_decoding"):
        wrap_once(model_class, method, _decode)
    wrap_once(model_class, "prepare_inputs_for_generation", _prepare_inputs)
    wrap_once(model_class, "_prepare_position_ids_for_generation", _prepare_positions)


def _forward(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    batch = find_batch(*args, *kwargs.values())
    return (
        original(*args, **kwargs) if batch is None else run_pass(batch, original, *args, **kwargs)
    )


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
