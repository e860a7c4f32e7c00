"""A layer's keys and values, as a stock cache holds them."""

import torch

from tightkv.transformers._layout import Layout
from tightkv.transformers._rows import Rows
from tightkv.transformers._tokens import PADDING


def dense_tensors(
    layout: Layout, rows: Rows, index: int
) -> tuple[torch.Tensor, torch.Tensor] | tuple[None, None]:
    """Copies, [rows, heads, tokens, dim], with zeros at the padding. `index` is the model's."""
    number, layer = next(
        (each for each in enumerate(layout.attention) if each[1].index == index), (0, None)
    )
    if layer is None or not rows.seen:
        return None, None
    real = torch.from_numpy(rows.history != PADDING)
    real = real[:, max(rows.seen - layer.window + 1, 0) :] if layer.window else real
    keys, values = (
        torch.zeros(*real.shape, layer.kv_heads, dim, dtype=layout.dtype)
        for dim in (layer.key_dim, layer.value_dim)
    )
    for row, sequence in enumerate(rows.sequences):
        k, v = keys[row, real[row]], values[row, real[row]]
        try:
            sequence.read_range(number, sequence.length() - len(k), k, v)
        except ValueError:
            raise ValueError(
                f"layer {index} has dropped some tokens, so its keys and values form no tensor; "
                "call cache.sequences[row].read(layer, head) for those of each head"
            ) from None
        keys[row, real[row]], values[row, real[row]] = k, v
    keys, values = (
        layer.whole_keys(keys, values).transpose(1, 2).roll(-layer.roll, -1),
        values.transpose(1, 2),
    )
    return (values, keys[..., layer.value_dim :]) if layer.latent else (keys, values)
