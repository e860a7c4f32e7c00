import copy

import numpy as np
import pytest
import torch

import tightkv
from reference import contents, make_cache, qkv

Q, K, V = qkv(100, 4, 2)
ROPE = tightkv.Rope([1.0])


def spoiled(array, value):
    array = array.copy()
    array[99, 1, 63] = value
    return array


def broadcast(tokens):
    return np.broadcast_to(K[:1], (tokens, 2, 64))


BAD_CALLS = {
    r"layer is 2.*use 0 to 1": lambda s: s.attend(2, Q, K, V),
    r"layer is -1": lambda s: s.length(-1),
    r"layer is 1099511627776": lambda s: s.append(2**40, K, V),
    r"layer is 'a'; pass an integer": lambda s: s.append("a", K, V),
    r"head is 2.*use 0 to 1": lambda s: s.read(0, 2),
    r"q has 3 heads.*2 KV heads": lambda s: s.attend(0, Q[:, :3], K, V),
    r"q has shape \[100, 4, 32\].*\[100, 4, 64\]": lambda s: s.attend(0, Q[..., :32], K, V),
    r"v has shape \[99, 2, 64\].*\[100, 2, 64\]": lambda s: s.append(0, K, V[1:]),
    r"k has shape \(1, 100, 2, 64\).*no batch axis": lambda s: s.append(0, K[None], V),
    r"k has dtype float64; convert": lambda s: s.append(0, K.astype(float), V),
    r"v has dtype int16": lambda s: s.append(0, K, V.astype(np.int16)),
    r"v has dtype torch.int16": lambda s: s.append(0, K, torch.zeros(V.shape, dtype=torch.int16)),
    r"k is on meta.*\.cpu\(\)": lambda s: s.append(0, torch.empty(K.shape, device="meta"), V),
    r"k is not dense": lambda s: s.append(0, torch.from_numpy(K).to_sparse(), V),
    r"k is a list": lambda s: s.append(0, K.tolist(), V),
    r"v is a NoneType": lambda s: s.attend(0, Q, K),
    r"q\[99, 1, 63\] is NaN": lambda s: s.attend(0, spoiled(Q, np.nan), K, V),
    r"k\[99, 1, 63\] is infinite": lambda s: s.attend(0, Q, spoiled(K, -np.inf), V),
    r"v\[99, 1, 63\] is NaN": lambda s: s.append(0, K, spoiled(V, np.nan)),
    r"v\[99, 1, 63\] is 65520.*float16.*bfloat16": lambda s: s.append(0, K, spoiled(V, 65520)),
    r"overflows float32": lambda s: s.attend(0, Q * 1e37, K * 1000, V),
    r"scale is nan": lambda s: s.attend(0, Q, K, V, scale=np.nan),
    r"softcap is 0.*above 0": lambda s: s.attend(0, Q, K, V, softcap=0),
    r"sink_logits has 2 values.*4 heads": lambda s: s.attend(0, Q, K, V, sink_logits=[0, 0]),
    r"sink_logits holds inf": lambda s: s.attend(0, Q, K, V, sink_logits=[0, 0, 0, np.inf]),
    r"out has shape": lambda s: s.attend(0, Q, K, V, out=np.empty_like(K)),
    r"out is read-only": lambda s: s.attend(0, Q, K, V, out=np.broadcast_to(Q, Q.shape)),
    r"out has strides.*share memory": lambda s: s.attend(
        0, Q, K, V, out=torch.empty(64).expand(Q.shape)
    ),
    r"q has 100 tokens.*layer 1 has seen only 0": lambda s: s.attend(1, Q),
    r"passes the limit of 2147483647": lambda s: s.append(0, broadcast(2**31), broadcast(2**31)),
    r"length is -1": lambda s: s.truncate(-1),
    r"cannot roll back 301 tokens of 300": lambda s: s.rollback(301),
    r"keep is 0;": lambda s: s.evict(0),
    r"keep is 1.5": lambda s: s.evict(1.5),
    r"keep is nan": lambda s: s.evict(np.nan),
    r'unknown share "heads".*head, layer, model': lambda s: s.evict(0.5, share="heads"),
    r"scores has 1 layers": lambda s: s.evict(0.5, scores=[np.ones((2, 300))]),
    r"scores\[0\] has 0 heads": lambda s: s.evict(0.5, scores=[None, None]),
    r"has 9 values.*holds 300": lambda s: s.evict(0.5, scores=np.ones((2, 2, 9))),
    r"scores\[0\]\[0\]\[0\] is NaN": lambda s: s.evict(0.5, scores=np.full((2, 2, 300), np.nan)),
    r"positions is empty": lambda s: s.retain(0, 0, []),
    r"position 300 is not among the 300": lambda s: s.retain(0, 0, [1, 300]),
    r"positions has dtype bool": lambda s: s.retain(0, 0, [True, False]),
    r"positions holds -1": lambda s: s.protect([-1]),
    r"call fork": copy.copy,
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_says_why_and_changes_nothing(message):
    cache = make_cache(layers=2, kv_heads=2, format="int4")
    seq, twin = cache.sequence(), cache.sequence()
    for each in (seq, twin):
        each.attend(0, *qkv(300, 4, 2, seed=1))
    before = cache.stats().bytes
    with pytest.raises((ValueError, TypeError), match=message):
        BAD_CALLS[message](seq)
    assert cache.stats().bytes == before
    assert np.array_equal(seq.attend(0, Q, K, V), twin.attend(0, Q, K, V))
    assert contents(seq, 2, 2) == contents(twin, 2, 2)


BAD_OPTIONS = {
    r"layers is 0": {"layers": 0},
    r"head_dim of layer 0 is 1025.*1 to 1024": {"head_dim": 1025},
    r"kv_heads has 2 values, but layers is 1": {"kv_heads": [1, 2]},
    r"head_dim is 64.0; pass an integer": {"head_dim": 64.0},
    r'unknown format "int5".*exact, int8, int4, int3, int2': {"format": "int5"},
    r'unknown dtype "float64"': {"dtype": "float64"},
    r"recent of layer 0 is -1": {"recent": -1},
    r"window of layer 1 is 0": {"layers": 2, "window": [None, 0]},
    r"threads is 0": {"threads": 0},
    r"max_bytes is -1": {"max_bytes": -1},
    r"budget is 131.*raise budget to 132": {"budget": 131},
    r'unknown policy "best".*echo': {"policy": "best"},
    r"echo.*no rope; pass rope": {"policy": "echo"},
    r'unknown snapkv parameter "size".*window, kernel': {
        "policy": tightkv.Policy("snapkv", size=1)
    },
    r"kernel.* is 4; use an odd number": {"policy": tightkv.Policy("snapkv", kernel=4)},
    r"takes no parameters": {"policy": tightkv.Policy("knorm", window=1)},
    r"33 frequencies, but head_dim is 64": {"rope": tightkv.Rope(np.ones(33))},
    r"shift_sinks.*pass window": {"shift_sinks": True, "rope": ROPE},
    r"shift_sinks.*pass rope": {"shift_sinks": True, "window": 8, "sinks": 2},
}


@pytest.mark.parametrize("message", BAD_OPTIONS)
def test_a_bad_option_says_why(message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_cache(**BAD_OPTIONS[message])


def test_ten_query_heads_on_four_are_refused():
    with pytest.raises(ValueError, match=r"10 heads.*4 KV heads"):
        make_cache(kv_heads=4).sequence().attend(0, *qkv(1, 10, 4))


def test_a_bad_batch_changes_no_sequence():
    cache = make_cache(kv_heads=2)
    a, b, closed = (cache.sequence() for _ in range(3))
    closed.close()
    for seqs, keys, lengths, message in [
        ([a, b], spoiled(K, np.nan), [50, 50], r"k\[99, 1, 63\] is NaN"),
        ([a, a], K, [50, 50], "twice"),
        ([a, closed], K, [50, 50], "closed"),
        ([a, make_cache(kv_heads=2).sequence()], K, [50, 50], "another cache"),
        ([a, b], K, [50, 49], "add up to 99"),
        ([a, b], K, [101, -1], "-1 tokens"),
        ([a, b], K, [100], "2 sequences but 1 lengths"),
    ]:
        with pytest.raises(ValueError, match=message):
            cache.attend(0, seqs, Q, keys, V, lengths)
        assert (a.length(), b.length(), cache.stats().bytes) == (0, 0, 0)


def test_an_output_too_large_for_its_type_is_refused():
    seq = make_cache(kv_heads=2, dtype="bfloat16").sequence()
    with pytest.raises(ValueError, match="overflows float16; pass q or out as bfloat16"):
        seq.attend(0, Q.astype(np.float16), K, V * 1e6)


def test_a_closed_sequence_is_refused():
    with make_cache().sequence() as seq:
        pass
    seq.close()
    for call in (seq.length, seq.fork, lambda: seq.evict(0.5), lambda: seq.read(0, 0)):
        with pytest.raises(ValueError, match="closed"):
            call()


def test_an_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("TIGHTKV_ISA", "avx1024")
    for call in (tightkv.isa, make_cache):
        with pytest.raises(ValueError, match=r"avx1024.*scalar"):
            call()
