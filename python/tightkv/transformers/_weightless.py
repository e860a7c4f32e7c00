"""A model's layout from its configuration alone, by probing a model that has no weights."""

from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto

from tightkv.transformers._layout import Layout
from tightkv.transformers._probe import probe


def layout_from_config(config: PreTrainedConfig) -> Layout:
    """Its shapes and windows are right. RoPE is unknown, and the type is bfloat16."""
    names = (
        modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        | modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    )
    if config.model_type not in names:
        raise ValueError(f"a {config.model_type!r} model generates no text; name one that does")
    with torch.device("meta"):
        model = getattr(transformers, names[config.model_type])._from_config(
            config,
            dtype=torch.bfloat16,
            attn_implementation="eager",
            experts_implementation="eager",
        )
    with _ZerosForWeights():  # type: ignore[no-untyped-call]
        return probe(model, has_weights=False)


class _ZerosForWeights(TorchDispatchMode):
    """What is computed from a weight comes out as zeros, at no cost. Masks are still real."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        on_meta = [x.is_meta for x in tree_leaves([args, kwargs]) if torch.is_tensor(x)]
        if op is torch.ops.aten._local_scalar_dense.default and any(on_meta):
            return 0
        if not any(on_meta) and str(kwargs.get("device")) == "meta":  # Moved to a weight's side.
            kwargs = kwargs | {"device": torch.device("cpu")}
        if not any(on_meta) or (all(on_meta) and str(kwargs.get("device")) != "cpu"):
            return op(*args, **kwargs)
        if op._schema.is_mutable:
            return args[0]
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
        shapes = op(*args, **{name: value for name, value in kwargs.items() if name != "device"})
        return tree_map_only(torch.Tensor, lambda x: torch.zeros_like(x, device="cpu"), shapes)
