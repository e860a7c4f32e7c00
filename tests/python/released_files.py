"""What the files in tests/data/snapshots were made from. Users' files cannot change, nor can this.

Run as a program with a folder's name, it writes them with whichever release is installed.
"""

import sys
from pathlib import Path

import numpy as np

import tightkv

VERSION_1 = Path(__file__).parents[1] / "data" / "snapshots" / "v1"
POLICIES = ["echo", "expected_attention", "h2o", "keydiff", "knorm", "snapkv", "streaming", "tova"]
DIM = 32
TEXT = " ".join(f"Boat {n} left pier {n * 7 % 11}." for n in range(6))
QUESTION = "Which pier?"
CONTEXT_OPTIONS = {"format": "int8", "dtype": "float16", "recent": 8, "keep": 0.4}


def noise(seed, *shape):
    """Multiples of 1/256 from -2 to 2, which depend on no library's generator."""
    x = (np.arange(np.prod(shape), dtype=np.uint32) + seed * 1_000_003) * np.uint32(2654435761)
    x = (x ^ x >> 15) * np.uint32(2246822519)
    return ((x >> 22).astype(np.float32) / 256 - 2).reshape(shape)


def attend(seq, stop, layer=0):
    """Goes on up to position `stop`, with two query heads, and returns their output."""
    q, k, v = (noise(3 * layer + i, stop, heads, DIM) for i, heads in enumerate([2, 1, 1]))
    start = seq.length(layer)
    return seq.attend(layer, q[start:], k[start:], v[start:])


def evicting_cache(policy):
    options = {"format": "int4", "recent": 8, "sinks": 2, "rope": tightkv.Rope([1.0, 0.01])}
    return tightkv.Cache(1, 1, DIM, policy=policy, identity="version 1", **options)


def sequel(seq):
    """Rows of numbers that show what an evicted sequence holds, and how it goes on."""
    rows = [seq.read(0, 0)[0], seq.scores(0, 0).clip(max=1e6), attend(seq, 204).ravel()]
    rows.append(seq.scores(0, 0).clip(max=1e6))
    seq.evict(0.6)
    return [*rows, seq.read(0, 0)[0]]


def windowed_cache():
    options = {"format": "int4", "recent": 8, "window": [None, 20]}
    return tightkv.Cache(2, 1, DIM, identity="version 1", **options)


def attend_both(seq, stop):
    return np.ravel([attend(seq, stop, layer) for layer in range(2)])


def model_and_tokenizer():
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    from tiny_models import byte_tokenizer

    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    config = LlamaConfig(vocab_size=260, num_attention_heads=4, num_key_value_heads=2, **shape)
    model = LlamaForCausalLM(config).eval().requires_grad_(False)
    for seed, (name, weight) in enumerate(sorted(model.state_dict().items())):
        weight.copy_(torch.from_numpy(noise(seed, *weight.shape)) / 8 + ("norm" in name))
    return model, byte_tokenizer()


def next_logits(model, context):
    import torch

    return model(torch.tensor([[5, 6, 7]]), past_key_values=context.cache.fork()).logits[0, -1]


def read_rows(path):
    return [np.array(line.split(), float) for line in path.read_text().splitlines()]


def _write_rows(path, rows):
    path.write_text("".join(" ".join(f"{x:.7g}" for x in row) + "\n" for row in rows))


def _write_evicted(folder):
    folder.mkdir(parents=True)
    for policy in POLICIES:
        seq = evicting_cache(policy).sequence()
        seq.protect([50, 51])
        attend(seq, 200)
        seq.evict(0.3)
        seq.save(folder / f"{policy}.safetensors")
        _write_rows(folder / f"{policy}.txt", sequel(seq))


def _write_store(folder):
    cache = windowed_cache()
    store, seq = tightkv.PrefixStore(cache, folder), cache.sequence()
    for stop in [68, 132]:
        attend_both(seq, stop)
        store.put(range(stop), seq)
    store.pin(range(69))
    seq.evict(0.3)
    store.put(range(132), seq, whole=True)
    hits = store.get(range(133)), store.get(range(132), whole=True)
    _write_rows(folder.with_suffix(".txt"), [attend_both(hit, 134) for hit in hits])


def _write_context(folder):
    from tightkv.transformers import Context

    model, tokenizer = model_and_tokenizer()
    context = Context(model, tokenizer, TEXT, store=folder / "store", **CONTEXT_OPTIONS)
    context.save(folder / "context.safetensors")
    answer = context.ask(QUESTION, 3).encode()
    _write_rows(folder / "context.txt", [next_logits(model, context).tolist(), answer])


if __name__ == "__main__":
    _write_evicted(Path(sys.argv[1], "evicted"))
    _write_store(Path(sys.argv[1], "windowed_store"))
    _write_context(Path(sys.argv[1], "context"))
