"""GGUF files in the shapes of popular models, with random weights in Q4_0.

A file has some of the model's layers, and as large a share of its vocabulary. It has twice the
experts that a token uses, which costs a token the same as all of them would.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

_BLOCK = np.dtype([("scale", "f2"), ("codes", "u1", 16)])
_SPREAD_OF_CODES = 4.61
_THIN_WIDTH = 64


class Builder:
    """A `thin` model has the same cache and next to no weights, so it fills that much sooner."""

    def __init__(self, path: Path, model: "Model", layers: int, thin: bool) -> None:
        self.file = gguf.GGUFWriter(path, model.architecture, use_temp_file=True)
        self.layers, self.thin, self.width = layers, thin, _THIN_WIDTH if thin else model.width
        self._rng = np.random.default_rng(0)
        tokens = 300 if thin else model.vocabulary * layers // model.layers // 64 * 64
        self.file.add_tokenizer_model("none")
        self.file.add_vocab_size(tokens)
        self.file.add_block_count(layers)
        self.file.add_context_length(131_072)
        self.file.add_embedding_length(self.width)
        self.file.add_layer_norm_rms_eps(1e-6)
        self.matrix("token_embd", tokens, self.width)
        self.matrix("output", tokens, self.width)
        self.norms("", "output_norm")

    def size(self, real: int, least: int = 32) -> int:
        return least if self.thin else real

    def matrix(self, name: str, *shape: int) -> None:
        blocks = np.empty((*shape[:-1], shape[-1] // 32), _BLOCK)
        size = 1 / (_SPREAD_OF_CODES * np.sqrt(shape[-1]))
        blocks["scale"] = self._rng.choice([-size, size], blocks.shape)
        codes = np.frombuffer(self._rng.bytes(blocks["codes"].size), np.uint8)
        blocks["codes"] = codes.reshape(blocks["codes"].shape)
        q4_0 = gguf.GGMLQuantizationType.Q4_0
        self.file.add_tensor(f"{name}.weight", blocks.view(np.uint8), raw_dtype=q4_0)

    def floats(self, name: str, *shape: int, value: float | None = None) -> None:
        numbers = self._rng.standard_normal(shape) / np.sqrt(shape[-1])
        numbers = numbers if value is None else np.full(shape, value)
        self.file.add_tensor(name, numbers.astype(np.float32))

    def norms(self, layer: str, *names: str) -> None:
        for name in names:
            self.floats(f"{layer}{name}.weight", self.width, value=1)

    def heads(self, heads: int, kv_heads: int | list[int], key: int, value: int) -> None:
        self.file.add_head_count(heads)
        self.file.add_head_count_kv(kv_heads)
        self.file.add_key_length(key)
        self.file.add_value_length(value)

    def attention(self, layer: str, heads: int, kv_heads: int, dim: int, gates: int = 0) -> None:
        self.matrix(layer + "attn_q", (heads + gates) * dim, self.width)
        self.matrix(layer + "attn_k", kv_heads * dim, self.width)
        self.matrix(layer + "attn_output", self.width, heads * dim)

    def feed_forward(self, layer: str, suffix: str, hidden: int, *experts: int) -> None:
        self.matrix(f"{layer}ffn_gate{suffix}", *experts, hidden, self.width)
        self.matrix(f"{layer}ffn_up{suffix}", *experts, hidden, self.width)
        self.matrix(f"{layer}ffn_down{suffix}", *experts, self.width, hidden)

    def with_experts(self, used: int, hidden: int) -> list[str]:
        """Gives every layer its experts, and returns the prefixes of the layers' tensors."""
        self.file.add_expert_count(2 * used)
        self.file.add_expert_used_count(used)
        self.file.add_expert_feed_forward_length(hidden)
        layers = [f"blk.{layer}." for layer in range(self.layers)]
        for layer in layers:
            self.norms(layer, "attn_norm")
            self.floats(layer + "ffn_gate_inp.weight", 2 * used, self.width)
            self.feed_forward(layer, "_exps", hidden, 2 * used)
        return layers


def _qwen(b: Builder) -> None:
    heads, hidden, state, inner, mixed = b.size(16, 2), b.size(512), 128, 4096, 8192
    b.heads(heads, 2, 256, 256)
    b.file.add_rope_dimension_count(64)
    b.file.add_rope_dimension_sections([11, 11, 10, 0])
    b.file.add_expert_shared_feed_forward_length(hidden)
    b.file.add_ssm_conv_kernel(4)
    b.file.add_ssm_inner_size(inner)
    b.file.add_ssm_state_size(state)
    b.file.add_ssm_time_step_rank(32)
    b.file.add_ssm_group_count(16)
    for number, layer in enumerate(b.with_experts(8, hidden), 1):
        b.norms(layer, "post_attention_norm")
        b.floats(layer + "ffn_gate_inp_shexp.weight", b.width)
        b.feed_forward(layer, "_shexp", hidden)
        if number % 4 == 0:
            b.attention(layer, heads, 2, 256, gates=heads)
            b.matrix(layer + "attn_v", 2 * 256, b.width)
            b.floats(layer + "attn_q_norm.weight", 256, value=1)
            b.floats(layer + "attn_k_norm.weight", 256, value=1)
            continue
        for name, rows in {"attn_qkv": mixed, "attn_gate": inner, "ssm_beta": 32}.items():
            b.matrix(layer + name, rows, b.width)
        b.matrix(layer + "ssm_alpha", 32, b.width)
        b.matrix(layer + "ssm_out", b.width, inner)
        b.floats(layer + "ssm_conv1d.weight", mixed, 4)
        b.floats(layer + "ssm_dt.bias", 32, value=0)
        b.floats(layer + "ssm_a", 32, value=-0.02)
        b.floats(layer + "ssm_norm.weight", state, value=1)


def gemma(b: Builder, window: int = 1024, dim: int = 256, period: int = 6) -> None:
    heads, slides = b.size(16, 8), [number % period != 0 for number in range(1, b.layers + 1)]
    b.heads(heads, [8 if each else 2 for each in slides], 512, 512)
    b.file.add_sliding_window(window)
    b.file.add_sliding_window_pattern(slides)
    b.file.add_key_length_swa(dim)
    b.file.add_value_length_swa(dim)
    b.file.add_rope_dimension_count_swa(dim)
    b.file.add_embedding_length_per_layer_input(0)
    b.file.add_feed_forward_length(b.size(2112))
    if not all(slides):
        b.floats("rope_freqs.weight", 256, value=1)
    for layer, sliding in zip(b.with_experts(8, b.size(704)), slides, strict=True):
        size = dim if sliding else 512
        b.attention(layer, heads, 8 if sliding else 2, size)
        if sliding:
            b.matrix(layer + "attn_v", 8 * size, b.width)
        b.floats(layer + "attn_q_norm.weight", size, value=size**-0.5)  # It scales no logit.
        b.floats(layer + "attn_k_norm.weight", size, value=1)
        b.feed_forward(layer, "", b.size(2112))
        b.floats(layer + "ffn_gate_inp.scale", b.width, value=1)
        b.norms(layer, "post_attention_norm", "ffn_norm", "post_ffw_norm", "pre_ffw_norm_2")
        b.norms(layer, "post_ffw_norm_1", "post_ffw_norm_2")


def _gpt_oss(b: Builder) -> None:
    heads, hidden = b.size(64, 8), b.size(2880)
    b.heads(heads, 8, 64, 64)
    b.file.add_sliding_window(128)
    for layer in b.with_experts(4, hidden):
        b.attention(layer, heads, 8, 64)
        b.matrix(layer + "attn_v", 8 * 64, b.width)
        b.norms(layer, "post_attention_norm")
        b.floats(layer + "attn_sinks.weight", heads)
        b.floats(layer + "attn_output.bias", b.width, value=0)
        b.floats(layer + "ffn_gate_inp.bias", 8, value=0)
        for name, size in {"gate": hidden, "up": hidden, "down": b.width}.items():
            b.floats(f"{layer}ffn_{name}_exps.bias", 8, size, value=0)


def _glm(b: Builder) -> None:
    heads, hidden, rank, query_rank = b.size(20, 1), b.size(1536), 512, b.size(768)
    b.heads(heads, 1, rank + 64, rank)
    b.file.add_q_lora_rank(query_rank)
    b.file.add_kv_lora_rank(rank)
    b.file.add_key_length_mla(256)
    b.file.add_value_length_mla(256)
    b.file.add_rope_dimension_count(64)
    b.file.add_expert_shared_count(1)
    for layer in b.with_experts(4, hidden):
        b.norms(layer, "ffn_norm")
        b.feed_forward(layer, "_shexp", hidden)
        b.floats(layer + "attn_q_a_norm.weight", query_rank, value=1)
        b.floats(layer + "attn_kv_a_norm.weight", rank, value=1)
        b.matrix(layer + "attn_q_a", query_rank, b.width)
        b.matrix(layer + "attn_q_b", heads * 256, query_rank)
        b.matrix(layer + "attn_kv_a_mqa", rank + 64, b.width)
        b.matrix(layer + "attn_k_b", heads, rank, 192)
        b.matrix(layer + "attn_v_b", heads, 256, rank)
        b.matrix(layer + "attn_output", b.width, heads * 256)


@dataclass(frozen=True)
class Model:
    architecture: str
    build: Callable[[Builder], None]
    layers: int
    period: int  # Of its kinds of layer.
    width: int
    vocabulary: int
    layer_bytes: float  # In a file, with its share of the vocabulary.

    def layers_within(self, size: float) -> int:
        periods = int(size / self.layer_bytes / self.period)
        return min(max(periods, 1) * self.period, self.layers)

    def write(self, path: Path, layers: int, *, thin: bool = False) -> Path:
        """Unless the file is there."""
        if not path.exists():
            builder = Builder(unfinished := path.with_suffix(".part"), self, layers, thin)
            self.build(builder)
            builder.file.write_header_to_file()
            builder.file.write_kv_data_to_file()
            builder.file.write_tensors_to_file()
            builder.file.close()
            unfinished.rename(path)
        return path


MODELS = {
    "Qwen3.6-35B-A3B": Model("qwen35moe", _qwen, 40, 4, 2048, 248_320, 63e6),
    "Gemma-4-26B-A4B": Model("gemma4", gemma, 30, 6, 2816, 262_144, 112e6),
    "gpt-oss-20b": Model("gpt-oss", _gpt_oss, 24, 2, 2880, 201_088, 155e6),
    "GLM-4.7-Flash": Model("deepseek2", _glm, 47, 1, 2048, 154_880, 68e6),
}
