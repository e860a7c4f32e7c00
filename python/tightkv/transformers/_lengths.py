"""What a prompt's length means to a model: whether it fits, and which RoPE frequencies it gets."""

from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel


def length_limit(model_config: PreTrainedConfig) -> int | None:
    """The most tokens that the model reads, with the stretch that its RoPE is set up for."""
    config = model_config.get_text_config(decoder=True)
    trained = getattr(config, "max_position_embeddings", None)
    if trained is None:
        return None
    limits = [trained]
    for rope in _ropes(config):
        if rope["rope_type"] == "dynamic":
            limits.append(trained * rope["factor"])
        elif rope["rope_type"] == "yarn":
            limits.append(rope["original_max_position_embeddings"] * (rope.get("factor") or 1))
    return int(max(limits))


def rope_stage(model_config: PreTrainedConfig, length: int) -> int:
    """0 while a prompt gets the model's first frequencies, and then the least length with its own.

    LongRoPE has a second table for long prompts, and dynamic RoPE one for every length. All of a
    prompt's keys are turned by the same table, so prompts at different stages share none.
    """
    config = model_config.get_text_config(decoder=True)
    stages = [0]
    for rope in _ropes(config):
        if rope["rope_type"] == "longrope" and length > rope["original_max_position_embeddings"]:
            stages.append(rope["original_max_position_embeddings"] + 1)
        elif rope["rope_type"] == "dynamic" and length > config.max_position_embeddings:
            stages.append(length)
    return max(stages)


@torch.no_grad()
def forget_longest_prompt(model: PreTrainedModel, length: int) -> None:
    """Dynamic RoPE keeps the frequencies of its longest prompt, until it sees a short one."""
    if rope_stage(model.config, length + 1) > length:
        model.base_model(input_ids=torch.zeros(1, 1, dtype=torch.long), use_cache=False)


def _ropes(config: PreTrainedConfig) -> list[dict[str, Any]]:
    """The model's RoPE parameters, or those of each kind of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    candidates = [parameters, *parameters.values()]
    return [each for each in candidates if isinstance(each, dict) and "rope_type" in each]
