"""Tiny GGUF models with seeded random weights, one for each kind of cache in llama.cpp."""

from dataclasses import dataclass
from functools import partial

import gguf
import numpy as np

# One ASCII character a token, so that a server never holds back half a UTF-8 character.
SPECIAL = ["<unk>", "<s>", "</s>"]
VOCABULARY = [*SPECIAL, "▁", "\n", *map(chr, range(33, 127))]
HEAD_DIM = 64
WINDOW = 96
HIDDEN = 64
# The spread of attention's logits: every token counts, and yet some count far more than others.
SHARPNESS = 2.0


def words(rng, count):
    return rng.integers(len(SPECIAL), len(VOCABULARY), count).tolist()


@dataclass
class Model:
    writer: gguf.GGUFWriter
    rng: np.random.Generator
    width: int = 128
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = HEAD_DIM

    def random(self, name, *shape, gain=1.0, dtype=np.float16):
        """Keeps the size of what it multiplies, but for `gain`."""
        values = self.rng.standard_normal(shape) * gain / np.sqrt(shape[-1])
        self.writer.add_tensor(name, values.astype(dtype))

    def constant(self, name, size, value=1.0):
        self.writer.add_tensor(name, np.full(size, value, np.float32))

    def norms(self, *names):
        for name in names:
            self.constant(f"{name}.weight", self.width)

    def start(self, layers, *, kv_heads=None, key=None, value=None, norm="output_norm"):
        """Returns the prefix of each layer's tensors."""
        self.writer.add_block_count(layers)
        self.writer.add_context_length(65536)
        self.writer.add_embedding_length(self.width)
        self.writer.add_feed_forward_length(HIDDEN)
        self.writer.add_head_count(self.heads)
        self.writer.add_head_count_kv(kv_heads or self.kv_heads)
        self.writer.add_key_length(key or self.head_dim)
        self.writer.add_value_length(value or self.head_dim)
        self.writer.add_layer_norm_rms_eps(1e-6)
        self.norms(norm)
        shape = len(VOCABULARY), self.width
        if self.writer.arch == "gemma2":  # It has no output matrix but this one.
            self.random("token_embd.weight", *shape, gain=0.5)
        else:
            scaled_by_llama_cpp = self.writer.arch == "gemma4"
            self.random("token_embd.weight", *shape, gain=1 if scaled_by_llama_cpp else 8)
            self.random("output.weight", *shape)
        return [f"blk.{layer}." for layer in range(layers)]

    def attention(self, layer, *, query_norm=None, gated=False):
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        self.norms(layer + "attn_norm")
        self.random(layer + "attn_q.weight", queries * (1 + gated), self.width, gain=SHARPNESS)
        self.random(layer + "attn_k.weight", keys, self.width)
        self.random(layer + "attn_v.weight", keys, self.width)
        self.random(layer + "attn_output.weight", self.width, queries)
        if query_norm:
            self.constant(layer + "attn_q_norm.weight", self.head_dim, query_norm)
            self.constant(layer + "attn_k_norm.weight", self.head_dim)

    def feed_forward(self, layer, *, gated=True, norm="ffn_norm"):
        self.norms(layer + norm)
        for name in ["gate", "up"] if gated else ["up"]:
            self.random(f"{layer}ffn_{name}.weight", HIDDEN, self.width)
        self.random(layer + "ffn_down.weight", self.width, HIDDEN, gain=0.5)

    def gemma_norms(self, layer):
        self.constant(layer + "post_attention_norm.weight", self.width, 0.4)
        self.constant(layer + "post_ffw_norm.weight", self.width, 0.2)


def llama(model):
    """Grouped queries, and RoPE on neighbouring channels."""
    for layer in model.start(2):
        model.attention(layer)
        model.feed_forward(layer)


def llama3(model):
    """Each of RoPE's frequencies has a factor of its own."""
    model.writer.add_tensor("rope_freqs.weight", np.linspace(1, 8, HEAD_DIM // 2, dtype=np.float32))
    llama(model)


def phi3(model):
    """RoPE on a part of each head."""
    model.width = model.heads * HEAD_DIM
    model.writer.add_rope_dimension_count(48)
    for layer in model.start(2):
        model.attention(layer)
        model.norms(layer + "ffn_norm")
        model.random(layer + "ffn_up.weight", 2 * HIDDEN, model.width)
        model.random(layer + "ffn_down.weight", model.width, HIDDEN, gain=0.5)


def overflowing(model):
    """The last token of the vocabulary has a key that float16 cannot hold."""
    llama(model)
    tensors = {name: info.tensor for name, info in model.writer.tensors[0].items()}
    tensors["token_embd.weight"][:, 0] = 0
    tensors["token_embd.weight"][-1, 0] = 100
    tensors["blk.0.attn_k.weight"][:, 0] = 60_000


def diffuse(model):
    """No page of a long context stands out to it, so that it seldom needs a full pass."""
    llama(model)
    for name, info in model.writer.tensors[0].items():
        if name.endswith("attn_q.weight"):
            info.tensor /= SHARPNESS


def wide(model):
    """A cache of 8 KiB a token in float16, which shows in the resident memory."""
    model.heads = model.kv_heads = 16
    llama(model)


def granite(model):
    """One cached head of an awkward size, and a scale of its own for attention's logits."""
    model.heads, model.kv_heads, model.head_dim = 3, 1, 80
    model.writer.add_attention_scale(0.09)
    model.writer.add_logit_scale(1.0)
    llama(model)


def qwen3(model):
    """RoPE on channels half a head apart."""
    for layer in model.start(2):
        model.attention(layer, query_norm=SHARPNESS)
        model.feed_forward(layer)


def gemma2(model):
    """A soft cap low enough to bite, and a window in layers 0 and 2."""
    model.writer.add_sliding_window(WINDOW)
    model.writer.add_attn_logit_softcapping(4.0)
    for layer in model.start(4):
        model.attention(layer)
        model.feed_forward(layer)
        model.gemma_norms(layer)


def gpt_oss(model):
    """Sinks that take a large share, and a window in layers 0 and 2."""
    experts = 2
    model.writer.add_sliding_window(WINDOW)
    model.writer.add_expert_count(experts)
    model.writer.add_expert_used_count(experts)  # With a choice, rounding could flip it.
    model.writer.add_expert_feed_forward_length(HIDDEN)
    for layer in model.start(4):
        model.attention(layer)
        model.norms(layer + "post_attention_norm")
        model.writer.add_tensor(layer + "attn_sinks.weight", np.float32([3, 5, 7, 6]))
        model.constant(layer + "attn_output.bias", model.width, 0)
        model.random(layer + "ffn_gate_inp.weight", experts, model.width)
        model.constant(layer + "ffn_gate_inp.bias", experts, 0)
        up, down = (HIDDEN, model.width), (model.width, HIDDEN)
        for name, shape in {"gate": up, "up": up, "down": down}.items():
            model.random(f"{layer}ffn_{name}_exps.weight", experts, *shape, gain=0.5)
            model.constant(f"{layer}ffn_{name}_exps.bias", (experts, shape[0]), 0)


def lfm2(model):
    """A hybrid: convolutions in layers 0 and 2, and attention in 1 and 3."""
    model.width = model.heads * HEAD_DIM
    model.writer.add_shortconv_l_cache(3)
    layers = model.start(4, kv_heads=[0, model.kv_heads] * 2, norm="token_embd_norm")
    for convolving, attending in zip(layers[::2], layers[1::2], strict=True):
        model.norms(convolving + "attn_norm")
        model.random(convolving + "shortconv.conv.weight", model.width, 3, dtype=np.float32)
        model.random(convolving + "shortconv.in_proj.weight", 3 * model.width, model.width)
        model.random(convolving + "shortconv.out_proj.weight", model.width, model.width, gain=0.2)
        model.attention(attending, query_norm=SHARPNESS)
    for layer in layers:
        model.feed_forward(layer)


def gemma4(model, per_layer=0):
    """Windows in the even layers. Layers 4 and 5 write nothing, and read the caches of 2 and 3."""
    model.writer.add_sliding_window(WINDOW)
    model.writer.add_sliding_window_pattern([True, False] * 3)
    model.writer.add_shared_kv_layers(2)
    model.writer.add_embedding_length_per_layer_input(per_layer)
    model.writer.add_key_length_swa(HEAD_DIM)
    model.writer.add_value_length_swa(HEAD_DIM)
    model.constant("rope_freqs.weight", HEAD_DIM // 2)
    for layer in model.start(6):
        model.attention(layer, query_norm=SHARPNESS / np.sqrt(HEAD_DIM))  # It scales no logit.
        model.feed_forward(layer)
        model.gemma_norms(layer)


def gemma4_two_sizes(model):
    """As in the large models, a layer that sees everything has fewer and wider heads."""
    model.writer.add_sliding_window(WINDOW)
    model.writer.add_sliding_window_pattern([True, False] * 2)
    model.writer.add_embedding_length_per_layer_input(0)
    model.writer.add_key_length_swa(HEAD_DIM)
    model.writer.add_value_length_swa(HEAD_DIM)
    model.writer.add_rope_dimension_count_swa(HEAD_DIM)
    model.constant("rope_freqs.weight", HEAD_DIM)
    shapes = [(4, HEAD_DIM), (1, 2 * HEAD_DIM)] * 2
    layers = model.start(4, kv_heads=[4, 1] * 2, key=2 * HEAD_DIM, value=2 * HEAD_DIM)
    for layer, (model.kv_heads, model.head_dim) in zip(layers, shapes, strict=True):
        model.attention(layer, query_norm=SHARPNESS / np.sqrt(model.head_dim))
        model.feed_forward(layer)
        model.gemma_norms(layer)


def gemma4_per_layer(model):
    """Each layer also has an embedding of its own, as in Gemma 4's small models."""
    size, layers = 32, 6
    gemma4(model, per_layer=size)
    model.random("per_layer_token_embd.weight", len(VOCABULARY), size * layers)
    model.random("per_layer_model_proj.weight", size * layers, model.width)
    model.constant("per_layer_proj_norm.weight", size)
    for layer in range(layers):
        model.random(f"blk.{layer}.inp_gate.weight", size, model.width)
        model.random(f"blk.{layer}.proj.weight", model.width, size)
        model.constant(f"blk.{layer}.post_norm.weight", model.width, 0.2)


def qwen3moe(model):
    """Experts with normalized weights."""
    experts = 2
    model.writer.add_expert_count(experts)
    model.writer.add_expert_used_count(experts)
    model.writer.add_expert_feed_forward_length(HIDDEN)
    for layer in model.start(2):
        model.attention(layer, query_norm=SHARPNESS)
        model.norms(layer + "ffn_norm")
        model.random(layer + "ffn_gate_inp.weight", experts, model.width)
        for name in "gate", "up":
            model.random(f"{layer}ffn_{name}_exps.weight", experts, HIDDEN, model.width)
        model.random(layer + "ffn_down_exps.weight", experts, model.width, HIDDEN, gain=0.5)


def qwen2vl(model):
    """M-RoPE: a token has a row and a column as well as a position."""
    model.width = model.heads * HEAD_DIM
    model.writer.add_rope_dimension_sections([8, 12, 12, 0])
    llama(model)


def mamba(model):
    """Recurrent layers alone."""
    inner, state, rank = 2 * model.width, 16, 8
    model.writer.add_ssm_conv_kernel(4)
    model.writer.add_ssm_inner_size(inner)
    model.writer.add_ssm_state_size(state)
    model.writer.add_ssm_time_step_rank(rank)
    for layer in model.start(2):
        model.norms(layer + "attn_norm")
        model.random(layer + "ssm_in.weight", 2 * inner, model.width)
        model.random(layer + "ssm_conv1d.weight", inner, 4, dtype=np.float32)
        model.constant(layer + "ssm_conv1d.bias", inner, 0)
        model.random(layer + "ssm_x.weight", rank + 2 * state, inner)
        model.random(layer + "ssm_dt.weight", inner, rank)
        model.constant(layer + "ssm_dt.bias", inner, -2)
        model.constant(layer + "ssm_a", (inner, state), -0.02)
        model.constant(layer + "ssm_d", inner)
        model.random(layer + "ssm_out.weight", model.width, inner)


def qwen35(model):
    """A hybrid: gated delta rules in layers 0 and 2, and gated attention in 1 and 3."""
    size, heads = 64, 2
    model.writer.add_rope_dimension_sections([8, 12, 12, 0])
    model.writer.add_full_attention_interval(2)
    model.writer.add_ssm_conv_kernel(4)
    model.writer.add_ssm_inner_size(size * heads)
    model.writer.add_ssm_state_size(size)
    model.writer.add_ssm_time_step_rank(heads)
    model.writer.add_ssm_group_count(heads)
    layers = model.start(4)
    for recurrent, attending in zip(layers[::2], layers[1::2], strict=True):
        model.norms(recurrent + "attn_norm")
        model.random(recurrent + "attn_qkv.weight", 3 * size * heads, model.width)
        model.random(recurrent + "attn_gate.weight", size * heads, model.width)
        model.random(recurrent + "ssm_conv1d.weight", 3 * size * heads, 4, dtype=np.float32)
        model.constant(recurrent + "ssm_dt.bias", heads, 0)
        model.constant(recurrent + "ssm_a", heads, -0.02)
        model.random(recurrent + "ssm_beta.weight", heads, model.width)
        model.random(recurrent + "ssm_alpha.weight", heads, model.width)
        model.constant(recurrent + "ssm_norm.weight", size)
        model.random(recurrent + "ssm_out.weight", model.width, size * heads)
        model.attention(attending, query_norm=SHARPNESS, gated=True)
    for layer in layers:
        model.feed_forward(layer, norm="post_attention_norm")


def mpt(model):
    """ALiBi."""
    model.width, model.kv_heads = model.heads * HEAD_DIM, model.heads
    model.writer.add_layer_norm_eps(1e-6)
    model.writer.add_max_alibi_bias(8.0)
    for layer in model.start(2):
        model.norms(layer + "attn_norm")
        model.random(layer + "attn_qkv.weight", 3 * model.width, model.width)
        model.random(layer + "attn_output.weight", model.width, model.width)
        model.feed_forward(layer, gated=False)


def deepseek2(model, layers=2, query_rank=0):
    """Latent attention: the values are a part of the keys."""
    rank, rotary = 64, 32
    model.writer.add_leading_dense_block_count(layers)
    model.writer.add_q_lora_rank(query_rank)
    model.writer.add_kv_lora_rank(rank)
    model.writer.add_key_length_mla(HEAD_DIM + rotary)
    model.writer.add_value_length_mla(HEAD_DIM)
    model.writer.add_rope_dimension_count(rotary)
    model.writer.add_expert_feed_forward_length(HIDDEN)
    model.writer.add_expert_shared_count(0)
    for layer in model.start(layers, kv_heads=1, key=rank + rotary, value=rank):
        model.norms(layer + "attn_norm")
        model.constant(layer + "attn_kv_a_norm.weight", rank)
        queries = model.heads * (HEAD_DIM + rotary)
        if query_rank:
            model.random(layer + "attn_q_a.weight", query_rank, model.width)
            model.constant(layer + "attn_q_a_norm.weight", query_rank)
            model.random(layer + "attn_q_b.weight", queries, query_rank, gain=SHARPNESS)
        else:
            model.random(layer + "attn_q.weight", queries, model.width, gain=SHARPNESS)
        model.random(layer + "attn_kv_a_mqa.weight", rank + rotary, model.width)
        model.random(layer + "attn_k_b.weight", model.heads, rank, HEAD_DIM)
        model.random(layer + "attn_v_b.weight", model.heads, HEAD_DIM, rank)
        model.random(layer + "attn_output.weight", model.width, model.heads * HEAD_DIM)
        model.feed_forward(layer)


def deepseek32(model):
    """Latent attention, through a mask that an indexer computes."""
    rank, size, heads = 32, 64, 2
    deepseek2(model, query_rank=rank)
    model.writer.add_indexer_head_count(heads)
    model.writer.add_indexer_key_length(size)
    model.writer.add_indexer_top_k(64)
    model.writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
    for layer in "blk.0.", "blk.1.":
        model.constant(layer + "indexer.k_norm.weight", size)
        model.constant(layer + "indexer.k_norm.bias", size, 0)
        model.random(layer + "indexer.proj.weight", heads, model.width)
        model.random(layer + "indexer.attn_k.weight", size, model.width)
        model.random(layer + "indexer.attn_q_b.weight", heads * size, rank)


MODELS = {
    "llama": ("llama", llama),
    "llama3": ("llama", llama3),
    "phi3": ("phi3", phi3),
    "overflowing": ("llama", overflowing),
    "diffuse": ("llama", diffuse),
    "wide": ("llama", wide),
    "granite": ("granite", granite),
    "qwen3": ("qwen3", qwen3),
    "gemma2": ("gemma2", gemma2),
    "gpt-oss": ("gpt-oss", gpt_oss),
    "lfm2": ("lfm2", lfm2),
    "gemma4": ("gemma4", gemma4),
    "gemma4-per-layer": ("gemma4", gemma4_per_layer),
    "qwen3moe": ("qwen3moe", qwen3moe),
    "qwen2vl": ("qwen2vl", qwen2vl),
    "mamba": ("mamba", mamba),
    "qwen35": ("qwen35", qwen35),
    "mpt": ("mpt", mpt),
    "deepseek2": ("deepseek2", deepseek2),
    "deepseek2-one-layer": ("deepseek2", partial(deepseek2, layers=1)),
    "deepseek2-deep": ("deepseek2", partial(deepseek2, layers=8)),
    "deepseek32": ("deepseek32", deepseek32),
    "gemma4-two-sizes": ("gemma4", gemma4_two_sizes),
}


def write(name, path):
    """Writes the model that `MODELS` calls `name`, and returns `path`."""
    architecture, build = MODELS[name]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(VOCABULARY)
    writer.add_token_scores([0.0] * len(VOCABULARY))
    kinds = gguf.TokenType
    writer.add_token_types([kinds.CONTROL if t in SPECIAL else kinds.NORMAL for t in VOCABULARY])
    build(Model(writer, np.random.default_rng(0)))
    return _finished(writer, path)


def write_adapter(path, seed=0):
    """A LoRA for the first layer of "llama"."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 8)
    model = Model(writer, np.random.default_rng(seed))
    model.random("blk.0.ffn_down.weight.lora_a", 8, HIDDEN)
    model.random("blk.0.ffn_down.weight.lora_b", model.width, 8)
    return _finished(writer, path)


def _finished(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
