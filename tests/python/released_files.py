"""What the files in tests/data/snapshots were made from. Users' files cannot change, nor can this.

Run as a program with a version and a folder, it writes them with whichever release is installed.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import tightkv

VERSION_1 = Path(__file__).parents[1] / "data" / "snapshots" / "v1"
VERSION_2 = VERSION_1.with_name("v2")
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


def evicting_cache(policy, **more):
    options = {"format": "int4", "recent": 8, "sinks": 2, "rope": tightkv.Rope([1.0, 0.01])}
    return tightkv.Cache(1, 1, DIM, policy=policy, identity="version 1", **options | more)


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


def model_and_tokenizer(window=None):
    from transformers import AutoConfig, AutoModelForCausalLM

    from tiny_models import byte_tokenizer

    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    shape |= {"vocab_size": 260, "num_attention_heads": 4, "num_key_value_heads": 2}
    shape |= {"sliding_window": window, "max_position_embeddings": window} if window else {}
    config = AutoConfig.for_model("mistral" if window else "llama", **shape)
    return _with_noise(AutoModelForCausalLM.from_config(config)), byte_tokenizer()


def latent_model():
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 260}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 4, "first_k_dense_replace": 2}
    shape |= {"kv_lora_rank": 32, "q_lora_rank": None, "qk_rope_head_dim": 16}
    shape |= {"qk_nope_head_dim": 16, "v_head_dim": 16}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v3", **shape))
    return _with_noise(model)


def _with_noise(model):
    import torch

    for seed, (name, weight) in enumerate(sorted(model.state_dict().items())):
        weight.copy_(torch.from_numpy(noise(seed, *weight.shape)) / 8 + ("norm" in name))
    return model.eval().requires_grad_(False)


def next_logits(model, context):
    import torch

    return model(torch.tensor([[5, 6, 7]]), past_key_values=context.cache.fork()).logits[0, -1]


# For each store of version 2: the model's window, and the options of its `TightCache`.
STORES = {
    "budget": (None, {"budget": 80, "recent": 8, "format": "int4"}),
    "named": (None, {"policy": "far_echo", "recent": 0, "format": "int4"}),
    "idle_window": (256, {"recent": 0}),
}


def first_logits(model, cache, tokens=110):
    import torch

    ids = torch.from_numpy(noise(7, 1, tokens) * 60 + 125).long()
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(ids, past_key_values=cache, **options).logits[0][0].numpy()


def held_under_a_budget(seq):
    attend(seq, 400)
    return seq.read(0, 0)[0]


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


def _write_latent(folder):
    from tightkv.transformers import TightCache

    model = latent_model()
    _write_context(folder / "context", model)
    first_logits(model, TightCache(model, store=folder / "store", recent=0))
    first_logits(model, cache := TightCache(model, budget=40, recent=8, format="int4"))
    cache.save(folder / "budget.safetensors")
    (folder / "budget.pickle").write_bytes(pickle.dumps(cache))
    _write_rows(folder / "budget.pickle.txt", [first_logits(model, cache, 120)])


def _write_context(folder, model=None):
    from tightkv.transformers import Context

    usual, tokenizer = model_and_tokenizer()
    model = model or usual
    context = Context(model, tokenizer, TEXT, store=folder / "store", **CONTEXT_OPTIONS)
    context.save(folder / "context.safetensors")
    answer = context.ask(QUESTION, 3).encode()
    _write_rows(folder / "context.txt", [next_logits(model, context).tolist(), answer])


def _write_version_2(folder):
    from tightkv.transformers import TightCache

    (folder / "evicted").mkdir(parents=True)
    seq = evicting_cache(tightkv.Policy("far_echo", summaries=8)).sequence()
    attend(seq, 200)
    seq.evict(0.3)
    seq.save(folder / "evicted/far_echo.safetensors")
    _write_rows(folder / "evicted/far_echo.txt", sequel(seq))

    seq = evicting_cache(None, budget=40).sequence()
    attend(seq, 200)
    seq.save(folder / "evicted/unnamed.safetensors")
    _write_rows(folder / "evicted/unnamed.txt", [held_under_a_budget(seq)])

    for name, (window, options) in STORES.items():
        model, _ = model_and_tokenizer(window)
        first_logits(model, TightCache(model, store=folder / name, **options))
        hits = [
            first_logits(model, TightCache(model, store=folder / name, **options), tokens)
            for tokens in (110, 75)
        ]
        _write_rows(folder / f"{name}.txt", hits)

    model, _ = model_and_tokenizer()
    first_logits(model, cache := TightCache(model, budget=40, recent=8, format="int4"))
    cache.save(folder / "budget.safetensors")
    (folder / "budget.pickle").write_bytes(pickle.dumps(cache))
    _write_rows(folder / "budget.pickle.txt", [first_logits(model, cache, 120)])


if __name__ == "__main__":
    version, target = sys.argv[1], Path(sys.argv[2])
    if version == "1":
        _write_evicted(target / "evicted")
        _write_store(target / "windowed_store")
    else:
        _write_version_2(target)
        _write_latent(target / "latent")
    _write_context(target / "context")
