"""A loaded sequence goes on as the saved one would."""

import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors

import tightkv
from reference import FORMATS, contents, error, inv_freq, make_cache, qkv
from snapshot_files import decode

ROPE = tightkv.Rope(inv_freq(64))
POLICIES = ["echo", "expected_attention", "h2o", "keydiff", "knorm", "snapkv", "streaming", "tova"]


def steps(seq, count, seed=1):
    q, k, v = qkv(count, heads=2, seed=seed)
    return np.concatenate([seq.attend(0, q[[i]], k[[i]], v[[i]]) for i in range(count)])


def filled(cache, tokens):
    seq = cache.sequence()
    seq.attend(0, *qkv(tokens, heads=2))
    return seq


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_loaded_sequence_continues_bit_for_bit(tmp_path, format, dtype, sealing):
    options = {"format": format, "dtype": dtype, **sealing}
    cache, other = make_cache(**options), make_cache(**options)
    seq = filled(cache, 300)
    seq.save(tmp_path / "a")
    loaded = other.load(tmp_path / "a")
    assert other.stats().bytes == cache.stats().bytes
    assert steps(loaded, 70).tobytes() == steps(seq, 70).tobytes()
    assert loaded.to_bytes() == seq.to_bytes()


@pytest.mark.parametrize("policy", POLICIES)
def test_rolling_eviction_continues_bit_for_bit(policy):
    cache = make_cache(format="int4", policy=policy, budget=60, recent=16, rope=ROPE)
    seq = cache.sequence()
    seq.protect([100, 1010])
    seq.attend(0, *qkv(1000, heads=2))
    seq.rollback(3)
    loaded = cache.from_bytes(seq.to_bytes())
    assert steps(loaded, 200).tobytes() == steps(seq, 200).tobytes()
    assert contents(loaded) == contents(seq)
    assert {100, 1010} <= set(loaded.read(0, 0)[0])


_CONTINUE = """
import json, sys, numpy as np, tightkv
seq = tightkv.Cache(1, 1, 64, **json.loads(sys.argv[1])).load("saved")
q, k, v = np.load("inputs.npz").values()
np.save("outputs", [seq.attend(0, q[[i]], k[[i]], v[[i]])[0] for i in range(len(q))])
"""


@pytest.mark.parametrize(
    "options", [{"window": 200}, {"policy": "h2o", "budget": 200}], ids=["window", "eviction"]
)
def test_saving_past_the_window_changes_nothing_in_a_new_process(tmp_path, options):
    options = {"format": "int4", "sinks": 2, **options}
    seq = filled(make_cache(**options), 521)
    seq.save(tmp_path / "saved")
    np.savez(tmp_path / "inputs", *qkv(300, heads=2, seed=1))
    subprocess.run([sys.executable, "-c", _CONTINUE, json.dumps(options)], cwd=tmp_path, check=True)
    assert np.load(tmp_path / "outputs.npy").tobytes() == steps(seq, 300).tobytes()


def test_a_loaded_window_rolls_back_as_far_as_the_saved_one():
    cache = make_cache(window=50)
    loaded = cache.from_bytes(filled(cache, 400).to_bytes())
    with pytest.raises(ValueError, match="window"):
        loaded.rollback(200)
    loaded.rollback(64)
    assert loaded.read(0, 0)[0].tolist() == list(range(286, 336))


def test_it_loads_under_every_instruction_set(isa, monkeypatch):
    cache = make_cache(format="int3")
    monkeypatch.setenv("TIGHTKV_ISA", tightkv.supported_isas()[0])
    seq = filled(make_cache(format="int3"), 300)
    loaded = cache.from_bytes(seq.to_bytes())
    assert loaded.to_bytes() == seq.to_bytes()
    assert error(steps(loaded, 5), steps(seq, 5)) < 0.02


def test_empty_and_uneven_sequences_save_and_load():
    cache = make_cache(layers=3, kv_heads=[1, 1, 2], format=["int2", "exact", "int8"])
    seq = cache.sequence()
    assert contents(cache.from_bytes(seq.to_bytes()), layers=3) == contents(seq, layers=3)
    seq.append(1, *qkv(70)[1:])
    assert contents(cache.from_bytes(seq.to_bytes()), layers=3) == contents(seq, layers=3)


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_bytes_are_the_file(tmp_path, kind):
    cache = make_cache()
    seq = filled(cache, 100)
    seq.save(str(tmp_path / "a"))
    assert (tmp_path / "a").read_bytes() == seq.to_bytes()
    assert contents(cache.from_bytes(kind(seq.to_bytes()))) == contents(seq)


def test_a_snapshot_large_enough_for_threads_loads():
    cache = make_cache(kv_heads=8, format="exact", threads=3)
    seq = cache.sequence()
    seq.append(0, *qkv(4000, kv_heads=8)[1:])
    assert contents(cache.from_bytes(seq.to_bytes()), heads=8) == contents(seq, heads=8)


def test_the_safetensors_package_opens_it(tmp_path):
    filled(make_cache(format="int4", identity="modèle"), 100).save(tmp_path / "a")
    with safetensors.safe_open(tmp_path / "a", "numpy") as file:
        assert file.metadata()["version"] == "2"
        assert json.loads(file.metadata()["settings"])["identity"] == "modèle"
        assert file.metadata()["layers"] == "length new_defaults scored"
        assert file.get_tensor("layers").tolist() == [[100, 1, 1]]


def test_rolled_back_tokens_are_not_written():
    _, k, v = qkv(30)
    kept, drafted = make_cache().sequence(), make_cache().sequence()
    kept.append(0, k[:20], v[:20])
    drafted.append(0, k, v)
    drafted.rollback(10)
    assert drafted.to_bytes() == kept.to_bytes()


@pytest.mark.parametrize("value_format", ["exact", "int3"])
@pytest.mark.parametrize("format", FORMATS)
def test_the_documented_layout_is_the_real_one(format, value_format):
    options = {"format": format, "value_format": value_format, "dtype": "bfloat16"}
    seq = make_cache(head_dim=72, value_dim=64, recent=10, **options).sequence()
    seq.attend(0, *qkv(400, dim=72, value_dim=64))
    seq.retain(0, 0, [p for p in range(400) if p % 3 or p > 250])
    seq.truncate(330)
    ((positions, keys, values),) = decode(seq.to_bytes())
    expected = seq.read(0, 0)
    assert positions.tolist() == expected[0].tolist()
    assert max(error(keys, expected[1]), error(values, expected[2])) < 1e-6


def test_loading_respects_max_bytes():
    source = make_cache()
    seq = filled(source, 300)
    cache = make_cache(max_bytes=source.stats().bytes)
    first = cache.from_bytes(seq.to_bytes())
    with pytest.raises(tightkv.CacheFull, match="max_bytes"):
        cache.from_bytes(seq.to_bytes())
    assert (cache.stats().bytes, contents(first)) == (source.stats().bytes, contents(seq))
    with pytest.raises(tightkv.CacheFull, match="max_bytes"):
        make_cache(max_bytes=source.stats().bytes - 1).from_bytes(seq.to_bytes())
