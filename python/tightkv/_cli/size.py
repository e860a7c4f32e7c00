"""Say what each format would take for a model, from its configuration alone."""

import argparse
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

import tightkv
from tightkv._cli._arguments import positive
from tightkv._cli._model_name import names_gguf, transformers_source
from tightkv._core import FORMATS, PAGE_TOKENS, POLICY_OF_KEYS
from tightkv._measure.llama.model_file import gguf_file

# Beyond its window and this many tokens more, every page of tokens adds the same bytes to a head.
_SETTLED = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a name on the Hugging Face hub, a folder or a GGUF file"
    )
    parser.add_argument(
        "--tokens", type=positive, metavar="N", help="(default: as many as the model reads)"
    )


class _Layer(NamedTuple):
    """With the names of `Cache`'s settings."""

    kv_heads: int
    head_dim: int
    value_dim: int
    window: int | None
    latent: bool

    @property
    def query_dim(self) -> int:
        return self.head_dim + self.value_dim if self.latent else self.head_dim


class _Model(NamedTuple):
    layers: list[_Layer]
    trained_tokens: int | None
    remark: str = ""


def run(arguments: argparse.Namespace) -> None:
    model = (_from_gguf if names_gguf(arguments.model) else _from_config)(arguments.model)
    tokens, kinds = arguments.tokens or model.trained_tokens, Counter(model.layers)
    if tokens is None:
        raise ValueError("the model's configuration gives no length; pass --tokens")
    sizes = {
        format: sum(
            count * layer.kv_heads * _head_bytes(format, layer, tokens)
            for layer, count in kinds.items()
        )
        for format in FORMATS
    }
    described = [
        f"{layers} layers of {heads} KV heads of {head_dim}"
        for (heads, head_dim), layers in Counter(
            (layer.kv_heads, layer.query_dim) for layer in model.layers
        ).items()
    ]
    print(f"{tokens:,} tokens in {' and '.join(described)}:")
    for format, size in sizes.items():
        ratio = "16 bits" if format == "exact" else f"{sizes['exact'] / size:.1f}x smaller"
        print(f"  {format:<6}{size:>18,} bytes{size / 1e6:>13,.1f} MB   {ratio}")
    if model.remark:
        print(model.remark)


def _from_config(name: str) -> _Model:
    transformers_source(name)

    from tightkv._cli._model import load_config
    from tightkv.transformers._weightless import layout_from_config

    config = load_config(name)
    layout = layout_from_config(config)
    options = layout.core_options({})
    layers = zip(layout.stored_with(options).attention, options["window"], strict=True)
    state = sum(shape.numel() * type.itemsize for shape, type in layout.recurrent_shapes.values())
    return _Model(
        [_Layer(x.kv_heads, x.key_dim, x.value_dim, window, x.stored_once) for x, window in layers],
        getattr(config.get_text_config(decoder=True), "max_position_embeddings", None),
        f"Recurrent layers add {state:,} bytes at any length and in any format." if state else "",
    )


def _from_gguf(name: str) -> _Model:
    """By llama.cpp's own defaults. Which layers have a window is in its code, not in the file."""
    path = gguf_file(name)

    from gguf import GGUFReader

    try:
        file = GGUFReader(path)
        prefix = file.fields["general.architecture"].contents() + "."
        settings = {
            x.removeprefix(prefix): y.contents()
            for x, y in file.fields.items()
            if x.startswith(prefix)
        }
        count = settings["block_count"] - settings.get("nextn_predict_layers", 0)

        def each_layer(key: str, default: Any) -> list[int]:
            listed: list[int] = np.broadcast_to(
                settings.get(key, default), settings["block_count"]
            ).tolist()
            return listed

        heads = each_layer("attention.head_count", 0)
        width = settings["embedding_length"] // max(*heads, 1)
        shapes = zip(
            each_layer("attention.head_count_kv", heads),
            each_layer("attention.key_length", width),
            each_layer("attention.value_length", width),
            strict=True,
        )
    except (IndexError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{name} is damaged, or no language model ({error!a:.80}); get it again"
        ) from None
    interval, own = (
        settings.get("full_attention_interval", 1),
        count - settings.get("attention.shared_kv_layers", 0),
    )
    latent = "attention.key_length_mla" in settings
    layers = [
        _Layer(kv_heads, key_dim - value_dim if latent else key_dim, value_dim, None, latent)
        for i, (kv_heads, key_dim, value_dim) in enumerate(shapes, 1)
        if kv_heads and i % interval == 0 and i <= own
    ]
    if not layers:
        raise ValueError(f"no layer of {name} keeps keys and values; name a model with attention")
    remark = "Layers with a window are counted at full length, and may take less."
    has_window = settings.get("attention.sliding_window")
    return _Model(layers, settings.get("context_length"), remark if has_window else "")


def _head_bytes(format: str, layer: _Layer, tokens: int) -> int:
    """Measured on a short sequence of zeros, so that it is what the library takes."""
    shape = layer._replace(kv_heads=1)._asdict()
    cache = tightkv.Cache(1, **shape, format=format, policy=POLICY_OF_KEYS)
    sequence, window = cache.sequence(), layer.window

    def bytes_after(count: int) -> int:
        dims = layer.query_dim, layer.head_dim, layer.value_dim
        q, k, v = (np.broadcast_to(np.float16(0), (count, 1, dim)) for dim in dims)
        sequence.append(0, k[:-PAGE_TOKENS], v[:-PAGE_TOKENS])
        sequence.attend(0, *(x[-PAGE_TOKENS:] for x in (q, k, v)))  # Queries leave their moments.
        return cache.stats().bytes

    settled = _SETTLED + (window if window and window < tokens else 0)
    pages_left_out = max(tokens - settled, 0) // PAGE_TOKENS
    short = bytes_after(tokens - pages_left_out * PAGE_TOKENS)
    return short + pages_left_out * (bytes_after(PAGE_TOKENS) - short)
