"""Tiny random models and a byte tokenizer, so that most tests need no download."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 260
WINDOW = 8
CHECKED_TOKENS = 8  # Of a store's hit, at most.

_SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,  # Large enough that attention is far from uniform.
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_MIXED_LAYERS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 24, **_MIXED_LAYERS}
_QWEN = {"use_sliding_window": True, **_MIXED_LAYERS}
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}

# What sets each architecture apart is switched on: windows, soft caps, scales, partial RoPE.
_SETTINGS = {
    "gemma": {"head_dim": 32},
    "gemma2": {"attn_logit_softcapping": 2.0, **_GEMMA},
    "gemma3": _GEMMA,
    "gemma3_text": _GEMMA,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "num_key_value_heads": None},
    "gpt_oss": {"head_dim": 16, "max_position_embeddings": 131072, **_EXPERTS, **_MIXED_LAYERS},
    "granite": {"attention_multiplier": 0.1},
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "mixtral": _EXPERTS,
    "olmo2": {},
    "phi3": {"partial_rotary_factor": 0.5},
    "qwen2": _QWEN,
    "qwen3": {"head_dim": 24, **_QWEN},
    "qwen3_moe": {
        "use_sliding_window": True,
        "sliding_window": WINDOW,
        "moe_intermediate_size": 32,
        **_EXPERTS,
    },
}
MODEL_TYPES = list(_SETTINGS)


def tiny_model(model_type="llama", dtype=torch.float32, attention="eager", **overrides):
    """The same arguments give the same weights. Eager attention has every option."""
    settings = _SHARED | _SETTINGS.get(model_type, {}) | overrides
    if model_type == "gemma3":
        settings = {
            "text_config": settings,
            "vision_config": _VISION,
            "mm_tokens_per_image": 4,
            "image_token_index": VOCABULARY - 1,
        }
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=dtype)
    return model.eval().requires_grad_(False)


def long_model():
    """No page of a long context stands out to it, so that it seldom needs a full pass."""
    model = tiny_model(max_position_embeddings=8192)
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight *= 0.2
    return model


def random_ids(tokens, rows=1, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, 256, (rows, tokens), generator=generator)


def count_tokens(model):
    """A list that grows by the number of tokens in each forward pass."""
    counts = []
    embeddings = model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    return counts


def byte_tokenizer(chat=True):
    """A token for each byte, after <pad>, and <turn> to mark a chat's turns."""
    alphabet = ["<pad>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "<turn>"]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    template = "{% for message in messages %}<turn>{{ message.content | trim }}{% endfor %}<turn>"
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        eos_token="<turn>",
        chat_template=template if chat else None,
    )


def prose(sentences):
    return " ".join(f"Boat {n} left pier {n * 7 % 11} at {n % 12 + 1}." for n in range(sentences))
