"""Say what each format would take for a model, from its configuration alone."""

import argparse
from collections import Counter

import numpy as np

import tightkv
from tightkv._cli._arguments import positive
from tightkv._core import FORMATS, PAGE_TOKENS

# Beyond its window and this many tokens more, every page of tokens adds the same bytes to a head.
_SETTLED = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder"
    )
    parser.add_argument(
        "--tokens", type=positive, metavar="N", help="(default: as many as the model reads)"
    )


def run(arguments: argparse.Namespace) -> None:
    from tightkv._cli._model import load_config
    from tightkv.transformers._weightless import layout_from_config

    config = load_config(arguments.model)
    layout = layout_from_config(config)
    trained = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    tokens = arguments.tokens or trained
    if tokens is None:
        raise ValueError("the model's configuration gives no length; pass --tokens")
    options = layout.core_options({})
    shapes = [options[name] for name in ("kv_heads", "head_dim", "value_dim", "window")]
    kinds = Counter(zip(*shapes, strict=True))
    sizes = {
        format: sum(
            layers * heads * _head_bytes(format, head_dim, value_dim, window, tokens)
            for (heads, head_dim, value_dim, window), layers in kinds.items()
        )
        for format in FORMATS
    }
    described = [
        f"{layers} layers of {heads} KV heads of {head_dim}"
        for (heads, head_dim), layers in Counter(zip(*shapes[:2], strict=True)).items()
    ]
    print(f"{tokens:,} tokens in {' and '.join(described)}:")
    for format, size in sizes.items():
        ratio = "16 bits" if format == "exact" else f"{sizes['exact'] / size:.1f}x smaller"
        print(f"  {format:<6}{size:>18,} bytes{size / 1e6:>13,.1f} MB   {ratio}")
    if state := sum(
        shape.numel() * type.itemsize for shape, type in layout.recurrent_shapes.values()
    ):
        print(f"Recurrent layers add {state:,} bytes at any length and in any format.")


def _head_bytes(format: str, head_dim: int, value_dim: int, window: int | None, tokens: int) -> int:
    """Measured on a short sequence of zeros, so that it is what the library takes."""
    cache = tightkv.Cache(1, 1, head_dim, value_dim=value_dim, format=format, window=window)
    sequence = cache.sequence()

    def bytes_after(count: int) -> int:
        k, v = (np.broadcast_to(np.float16(0), (count, 1, dim)) for dim in (head_dim, value_dim))
        sequence.append(0, k[:-PAGE_TOKENS], v[:-PAGE_TOKENS])
        k, v = k[-PAGE_TOKENS:], v[-PAGE_TOKENS:]
        sequence.attend(0, k, k, v)  # Queries leave their moments.
        return cache.stats().bytes

    settled = _SETTLED + (window if window and window < tokens else 0)
    pages_left_out = max(tokens - settled, 0) // PAGE_TOKENS
    short = bytes_after(tokens - pages_left_out * PAGE_TOKENS)
    return short + pages_left_out * (bytes_after(PAGE_TOKENS) - short)
