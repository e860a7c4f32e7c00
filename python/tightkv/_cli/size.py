"""Say what each format would take for a model, from its configuration alone."""

import argparse
from collections import Counter

import numpy as np

import tightkv
from tightkv._cli._arguments import positive
from tightkv._core import FORMATS

_PAGE = 64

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
    from tightkv.transformers._architectures import shape_options

    config = load_config(arguments.model)
    shape = shape_options(config)
    tokens = arguments.tokens or config.get_text_config(decoder=True).max_position_embeddings
    sizes = {
        format: sum(
            layers * shape["kv_heads"] * _head_bytes(format, shape["head_dim"], window, tokens)
            for window, layers in Counter(shape["window"]).items()
        )
        for format in FORMATS
    }
    print(
        f"{tokens:,} tokens in {shape['layers']} layers "
        f"of {shape['kv_heads']} KV heads of {shape['head_dim']}:"
    )
    for format, size in sizes.items():
        ratio = "16 bits" if format == "exact" else f"{sizes['exact'] / size:.1f}x smaller"
        print(f"  {format:<6}{size:>18,} bytes{size / 1e6:>13,.1f} MB   {ratio}")


def _head_bytes(format: str, head_dim: int, window: int | None, tokens: int) -> int:
    """Measured on a short sequence of zeros, so that it is what the library takes."""
    cache = tightkv.Cache(1, 1, head_dim, format=format, window=window)
    sequence = cache.sequence()

    def bytes_after(count: int) -> int:
        zeros = np.broadcast_to(np.float16(0), (count, 1, head_dim))
        sequence.append(0, zeros[:-_PAGE], zeros[:-_PAGE])
        sequence.attend(0, *[zeros[-_PAGE:]] * 3)  # Queries leave their moments in the cache.
        return cache.stats().bytes

    settled = _SETTLED + (window if window and window < tokens else 0)
    pages_left_out = max(tokens - settled, 0) // _PAGE
    short = bytes_after(tokens - pages_left_out * _PAGE)
    return short + pages_left_out * (bytes_after(_PAGE) - short)
