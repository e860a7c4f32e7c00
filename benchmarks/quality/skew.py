"""Saves a copy of a Llama-like model whose keys' RoPE pairs are scaled by 1/30 to 30.

Its queries are scaled by the inverse, so it computes the same. Only a cache can tell the two apart.
"""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

LARGEST_FACTOR = 30


@torch.no_grad()
def skew(attention: Any) -> None:
    width, group = attention.head_dim, attention.num_key_value_groups
    heads = attention.k_proj.out_features // width
    pairs = LARGEST_FACTOR ** torch.empty(heads, width // 2).uniform_(-1, 1)
    factors = pairs.repeat(1, 2)  # RoPE pairs channel i with channel i + width / 2.
    attention.k_proj.weight *= factors.reshape(-1, 1)
    attention.q_proj.weight /= factors.repeat_interleave(group, dim=0).reshape(-1, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder")
    arguments = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    torch.manual_seed(0)
    for layer in model.model.layers:
        skew(layer.self_attn)
    model.save_pretrained(arguments.folder)
    AutoTokenizer.from_pretrained(arguments.model).save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()
