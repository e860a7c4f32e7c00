"""Hooks that show a TightCache what `update` cannot: the tokens, the padding, a pass's two ends.

They are installed once per model, and do nothing in a call that has no TightCache.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from typing import Any

import torch
from transformers import PreTrainedModel

from tightkv.transformers._architectures import text_config
from tightkv.transformers._attention import route_attention
from tightkv.transformers._keyword import keyword_in
from tightkv.transformers._layer import find_batch
from tightkv.transformers._reuse import reusing
from tightkv.transformers._tokens import check_conversation, new_tokens

# Transformers builds no mask when it is handed one with four dimensions.
_NO_MASK = torch.empty(0, 0, 0, 0, dtype=torch.bool, device="cpu")

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def install_hooks(model: PreTrainedModel) -> None:
    route_attention(text_config(model))
    decoder = model.base_model
    if _first_time(decoder, "forward"):
        parameters = tuple(inspect.signature(decoder.forward).parameters)
        decoder.register_forward_pre_hook(partial(_before_forward, parameters), with_kwargs=True)
        decoder.register_forward_hook(_after_forward, with_kwargs=True, always_call=True)
    if model.can_generate() and _first_time(model, "generate"):
        _wrap(model, "generate", _generate, model)
        if model.config.model_type == "phi3":
            _wrap(model, "prepare_inputs_for_generation", _prepare_phi3_inputs)


def _first_time(module: torch.nn.Module, hook: str) -> bool:
    # Noted on the module itself, so that a copy of it is known to have the hooks too.
    installed = vars(module).setdefault("_tightkv_hooks", set())
    first = hook not in installed
    installed.add(hook)
    return first


def _wrap(model: PreTrainedModel, method: str, wrapper: Callable[..., Any], *more: Any) -> None:
    original = getattr(model, method)
    # A partial, not a closure, and without the annotations: the model can be copied and pickled.
    wrapped = update_wrapper(
        partial(wrapper, original, *more), original, ("__name__", "__doc__"), ()
    )
    setattr(model, method, wrapped)


def _before_forward(
    parameters: tuple[str, ...],
    decoder: PreTrainedModel,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> _Arguments | None:
    arguments = dict(zip(parameters, args, strict=False)) | kwargs
    batch = find_batch(arguments.get(keyword_in(arguments)))
    if batch is None:
        return None
    if batch.decoder is not decoder:
        raise ValueError(
            "this TightCache was made for another model; make one with TightCache(model)"
        )
    _check_plain_causal_attention(decoder, arguments)
    route_attention(text_config(decoder))  # In case it has been set back since.
    batch.begin_pass(new_tokens(arguments, batch.history))
    return (), arguments | {"attention_mask": _NO_MASK, "tightkv_batch": batch}


def _after_forward(
    decoder: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any
) -> None:
    # After an exception, `output` is None. After KeyboardInterrupt this hook is skipped, and the
    # pass is abandoned when the cache is next used.
    batch = kwargs.get("tightkv_batch")
    if batch is not None and batch.abandon_pass() and output is not None:
        raise RuntimeError(
            "some of the model's layers did not attend through the cache, so it computes on what "
            "the cache returns or has fewer layers than the cache; use a stock cache"
        )


def _check_plain_causal_attention(decoder: PreTrainedModel, arguments: Mapping[str, Any]) -> None:
    config = decoder.config
    if arguments.get("output_attentions", config.output_attentions):
        raise ValueError(
            "output_attentions is on, but TightCache never forms the attention weights; "
            "use a stock cache"
        )
    if arguments.get("is_causal", getattr(config, "is_causal", None)) is False:
        raise ValueError("is_causal is False, but TightCache is always causal; use a stock cache")
    token_types = arguments.get("token_type_ids") if config.model_type == "gemma3" else None
    if token_types is not None and token_types.any():
        raise ValueError(
            "the input has image tokens, which attend to each other both ways, but TightCache is "
            "always causal; use a stock cache for images"
        )


def _generate(
    original: Callable[..., Any], model: PreTrainedModel, /, *args: Any, **kwargs: Any
) -> Any:
    batch = find_batch(kwargs.get(keyword_in(kwargs)))
    if batch is None:
        return original(*args, **kwargs)
    ids = args[0] if args else kwargs.get("inputs", kwargs.get("input_ids"))
    mask = kwargs.get("attention_mask")
    # A mask longer than the ids is how a caller says that they are only the new tokens.
    if batch.seen and ids is not None and (mask is None or mask.shape == ids.shape):
        check_conversation(ids, batch.history)
    try:
        with reusing(model, kwargs[keyword_in(kwargs)], ids, kwargs):
            return original(*args, **kwargs)
    finally:
        batch.drafting = False  # Transformers turns this on, and never off.
        batch.settle()


def _prepare_phi3_inputs(
    original: Callable[..., dict[str, Any]], input_ids: torch.Tensor, **kwargs: Any
) -> dict[str, Any]:
    """Phi-3 drops its cache when RoPE switches to its long frequencies, and reads all again.

    The TightCache is emptied and takes that reading, where a stock cache would replace it.
    """
    inputs = original(input_ids, **kwargs)
    keyword = keyword_in(kwargs)
    batch = find_batch(kwargs.get(keyword))
    if batch is None or inputs.get(keyword) is not None:
        return inputs
    positions = inputs.get("position_ids")
    if positions is not None and positions[:, 0].any():
        raise ValueError(
            "this 'phi3' model passes original_max_position_embeddings, where its cached keys go "
            "stale, but generate() does not feed it the whole conversation again; pass all of "
            "the conversation to an empty cache"
        )
    batch.select([])
    return inputs | {keyword: kwargs[keyword]}
