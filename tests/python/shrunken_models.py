"""A tiny random model of any type, made by shrinking its default configuration."""

import dataclasses
import inspect
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto import modeling_auto

from tiny_models import VOCABULARY, WINDOW

CLASSES = {
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
}
LAYERS = 4
IMAGE = VOCABULARY - 1
_MOST_PARAMETERS = 60_000_000

# A setting of any of these names gets that value, if its default is a number.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: """hidden_size d_model n_embd embed_dim intermediate_size intermediate_size_mlp ffn_dim
        ffn_hidden_size decoder_ffn_dim encoder_ffn_dim n_inner word_embed_proj_dim out_hidden_size
        lru_width dense_intermediate_size prefix_dense_intermediate_size projection_dim
        vision_output_dim projector_input_dim projector_output_dim text_hidden_size""",
    32: """moe_intermediate_size shared_intermediate_size shared_expert_intermediate_size
        moe_shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank kv_lora_rank
        global_head_dim""",
    16: """head_dim v_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim
        linear_head_dim hidden_size_per_layer_input num_position_embeddings kv_channels
        attention_head_dim swa_head_dim""",
    8: """qk_rope_head_dim rotary_dim mamba_d_state ssm_state_size state_size mamba_chunk_size
        chunk_size laurel_rank index_head_dim""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads linear_num_value_heads linear_num_heads num_experts
        num_local_experts n_routed_experts moe_num_experts swa_num_attention_heads""",
    2: """num_key_value_heads num_global_key_value_heads linear_num_key_heads num_experts_per_tok
        moe_k moe_topk top_k_experts swa_num_key_value_heads""",
    1: "n_group topk_group mamba_n_groups n_groups first_k_dense_replace",
}
_DEPTHS = [
    "num_hidden_layers",
    "n_layer",
    "num_layers",
    "decoder_layers",
    "encoder_layers",
    "depth",
]
_SIZE_OF = {
    **{name: size for size, names in _SIZES.items() for name in names.split()},
    **dict.fromkeys(_DEPTHS, LAYERS),
    **dict.fromkeys(["sliding_window", "attention_chunk_size"], WINDOW),
}

_NEEDED = {"head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"}

_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_ALTERNATING = ["linear_attention", "full_attention"] * 2
_SHARING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}

# What the defaults leave switched off, or the rule above gets wrong.
_SETTINGS = {
    "bamba": {"attn_layer_indices": [1, 3], **_MAMBA},
    "chameleon": {"vocabulary_map": {"<image>": IMAGE}},
    "dots1": {"n_shared_experts": 1},
    "emu3": {"vocabulary_map": {"<image>": IMAGE}},
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [32, 32],
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]},
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "longcat_flash": {"head_dim": 8, "num_hidden_layers": 8},
    "mamba2": {"num_heads": 8},
    "step3p5": {"sliding_window": WINDOW},
    "zaya": {"num_experts_per_tok": 1},
    "falcon_h1": {"mamba_d_ssm": 128, **_MAMBA},
    "gemma3n_text": _SHARING,
    "gemma4_text": _SHARING,
    "gemma4_unified": {
        "vision_config": {"patch_size": 2, "mm_embed_dim": 16, "output_proj_dims": 16}
    },
    "gemma4_unified_text": _SHARING,
    "granitemoehybrid": {"layer_types": _ALTERNATING, "position_embedding_type": "rope", **_MAMBA},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"floor_scale": 8192},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 16},
    "pixtral": {"image_size": 16, "patch_size": 4},
    "gemma3": {"mm_tokens_per_image": 4},
    "siglip_vision_model": {"image_size": 8, "patch_size": 2},
    "clip_vision_model": {"image_size": 8, "patch_size": 4},
    "qwen3_vl_vision": {"deepstack_visual_indexes": [0], "patch_size": 2},
    "qwen3_5_vision": {"patch_size": 2},
}


def shrunken_model(model_type, dtype=torch.float32, attention="eager", **overrides):
    """The same arguments give the same weights."""
    kind = getattr(transformers, CLASSES[model_type])
    default = kind.config_class() if kind.config_class else AutoConfig.for_model(model_type)

    def make():
        config = type(default)(**_shrink(default) | overrides)
        return kind._from_config(config, attn_implementation=attention)

    with torch.device("meta"):
        if (count := make().num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = make().eval().requires_grad_(False)
    for weight in model.parameters():
        if weight.is_floating_point() and not weight.any():  # A closed gate would hide a fault.
            weight.normal_(std=0.1)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    return model.to(dtype)


def _shrink(config):
    """The keywords that make a tiny one of its class."""
    names = {field.name for field in dataclasses.fields(config)}
    values = {name: value for name, value in vars(config).items() if name in names}
    layers = next((values[x] for x in _DEPTHS if values.get(x)), None)
    small = {}
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            small[name] = type(value)(**_shrink(value))
        elif name in _SIZE_OF and (value > 0 if type(value) is int else name in _NEEDED):
            small[name] = _SIZE_OF[name]
        elif isinstance(value, list | tuple) and len(value) == layers and "layer" in name:
            small[name] = [*dict.fromkeys(value)] * LAYERS
            small[name] = small[name][:LAYERS]
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            small[name] = IMAGE if name.startswith("image_token") else _special_token(name)
    if "initializer_range" in names:
        small["initializer_range"] = 0.15  # Large enough that attention is far from uniform.
    if "is_decoder" in names:
        small["is_decoder"] = True
    if "kv_lora_rank" in small:
        small.pop("head_dim", None)
        small |= {"num_key_value_heads": 4} if "num_key_value_heads" in names else {}
    return small | _rope(config, small) | _SETTINGS.get(config.model_type, {})


def _special_token(name):
    return {"pad_token_id": 0, "bos_token_id": 1}.get(name, 256 + len(name) % 3)


def _rope(config, small):
    """Positions on three axes divide a head's pairs of channels among them."""
    rope = getattr(config, "rope_parameters", None)
    if (
        not rope
        or "rope_theta" not in rope
        or "vision" in config.model_type
        or not _has_axes(config)
    ):
        return {}
    pairs = int(16 * rope.get("partial_rotary_factor", 1)) // 2
    section = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    return {"rope_parameters": rope | {"mrope_section": section}}


def _has_axes(config):
    folder = Path(inspect.getfile(type(config))).parent
    return any("mrope_section" in file.read_text() for file in folder.glob("modeling_*.py"))
