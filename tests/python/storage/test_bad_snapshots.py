"""A bad snapshot is refused with its cause, and changes nothing."""

import json
import os

import numpy as np
import pytest
import safetensors.numpy

import tightkv
from reference import contents, inv_freq, make_cache, qkv
from snapshot_files import ATTACHMENTS, put_together, take_apart
from tightkv import SnapshotError

ROPE = tightkv.Rope(inv_freq(64))


def saved(tokens=200, **options):
    seq = make_cache(**options).sequence()
    seq.attend(0, *qkv(tokens, heads=2, kv_heads=options.get("kv_heads", 1)))
    return seq.to_bytes()


@pytest.fixture
def cache():
    """It must come out of the test as it went in."""
    cache = make_cache(format="int4", sinks=0, recent=0)
    live = cache.from_bytes(saved(64, format="int4", sinks=0, recent=0))
    before = contents(live), cache.stats().bytes, cache.stats().sequences
    yield cache
    assert (contents(live), cache.stats().bytes, cache.stats().sequences) == before


def test_a_file_cut_at_any_length_is_refused(cache):
    whole = memoryview(saved(64, format="int4", sinks=0, recent=0))
    for length in range(len(whole)):
        with pytest.raises(SnapshotError, match="cut short"):
            cache.from_bytes(whole[:length])
    with pytest.raises(SnapshotError, match="too long"):
        cache.from_bytes(bytes(whole) + b"\0")


def test_a_flip_of_any_byte_is_refused(cache):
    snapshot = bytearray(saved(64, format="int4", sinks=0, recent=0))
    for index in range(len(snapshot)):
        snapshot[index] ^= 1 << index % 8
        with pytest.raises(SnapshotError):
            cache.from_bytes(snapshot)
        snapshot[index] ^= 1 << index % 8


def test_a_late_flip_in_a_large_file_is_named_and_frees_what_was_read(cache, tmp_path):
    seq = make_cache(format="int4", sinks=0, recent=0).sequence()
    seq.append(0, *qkv(64_000)[1:])
    snapshot = bytearray(seq.to_bytes())
    snapshot[-5000] ^= 1
    (tmp_path / "late").write_bytes(snapshot)
    reserved = cache.stats().reserved_bytes
    with pytest.raises(SnapshotError, match=r"late: .*checksum"):
        cache.load(tmp_path / "late")
    assert cache.stats().reserved_bytes <= reserved + 2**21  # The pool keeps one spare slab.


def test_what_is_no_file_is_refused(cache, tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        cache.load(tmp_path / "missing")
    with pytest.raises(IsADirectoryError):
        cache.load(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(SnapshotError):
        cache.load(tmp_path / "pipe")
    with pytest.raises(TypeError, match="path is a int"):
        cache.load(3)
    with pytest.raises(TypeError, match="data is a str"):
        cache.from_bytes("chat.safetensors")


def with_header(text):
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"GGUF\3\0\0\0" + bytes(100), "not a tightkv file"),
        (b"\xff" * 64, "not a tightkv file"),
        (safetensors.numpy.save({"weight": np.zeros(4)}, {"format": "pt"}), 'format is "pt"'),
        (safetensors.numpy.save({"weight": np.zeros(4)}), "not a tightkv file"),
        (with_header(b"[" * 200_000 + b"]" * 200_000), "not a JSON object"),
        (with_header(b"[" + b"{}," * 1_000_000 + b"{}]"), "not a JSON object"),
        (with_header(b'{"\xff": 1}'), "not a JSON object"),
    ],
    ids=["gguf", "noise", "weights", "no metadata", "deep", "wide", "not UTF-8"],
)
def test_a_foreign_file_is_refused(cache, content, cause):
    with pytest.raises(SnapshotError, match=cause):
        cache.from_bytes(content)


BASE = {"kv_heads": 2, "window": 100, "identity": "a", "rope": ROPE, "policy": "snapkv", "sinks": 4}


@pytest.mark.parametrize(
    "change",
    [
        {"format": "int4"},
        {"value_format": "int4"},
        {"dtype": "bfloat16"},
        {"window": 101},
        {"window": None},
        {"identity": "b"},
        {"identity": ""},
        {"kv_heads": 1, "head_dim": 128},
        {"value_dim": 63},
        {"layers": 2},
        {"recent": 127},
        {"sinks": 3},
        {"shift_sinks": True},
        {"budget": 500},
        {"policy": "tova"},
        {"policy": tightkv.Policy("snapkv", window=8)},
        {"policy": tightkv.Policy("snapkv", share="head")},
        {"rope": None},
        {"rope": tightkv.Rope(inv_freq(64, 10_001))},
        {"rope": tightkv.Rope(inv_freq(32))},
        {"rope": tightkv.Rope(inv_freq(64), interleaved=True)},
    ],
    ids=lambda change: "+".join(change),
)
def test_another_setting_is_refused_by_name(change):
    with pytest.raises(SnapshotError) as refusal:
        make_cache(**BASE | change).from_bytes(saved(**BASE))
    assert all(f" {name}" in str(refusal.value) for name in change)


def test_a_setting_of_one_layer_is_refused_by_name():
    uniform, mixed = make_cache(layers=3), make_cache(layers=3, window=[None, 8, None], sinks=4)
    with pytest.raises(SnapshotError, match=r"window\[1\] is 8 there and none here"):
        uniform.from_bytes(mixed.sequence().to_bytes())
    with pytest.raises(SnapshotError, match=r"window\[1\] is none there and 8 here"):
        mixed.from_bytes(uniform.sequence().to_bytes())


def test_what_gives_the_bytes_no_meaning_may_differ():
    rope = tightkv.Rope(inv_freq(64).astype(np.float32))
    cache = make_cache(**BASE | {"rope": rope, "threads": 1, "max_bytes": 10**6})
    assert cache.from_bytes(saved(**BASE)).length() == 200


@pytest.mark.parametrize(
    ("table", "column", "row", "value", "cause"),
    [
        ("layers", "length", 0, -1, "impossible length"),
        ("layers", "length", 0, 2**31, "impossible length"),
        ("layers", "length", 0, 199, "out of order"),
        ("layers", "horizon", 0, 70, "window"),
        ("lanes", "pages", 0, 2**40, "more pages"),
        ("lanes", "pages", 0, -1, "more pages"),
        ("lanes", "pages", 0, 4, "belong to no head"),
        ("lanes", "query_moments", 0, 2**40, "more bytes"),
        ("lanes", "home_anchor", 0, -2, "more bytes"),
        ("lanes", "summaries", 0, 0, "summaries"),
        ("lanes", "query_sample", 0, 0, "policy"),
        ("lanes", "tally", 0, 0, "policy"),
        ("lanes", "tally", 0, 804, "scores for tokens"),
        ("pages", "capacity", 0, 80, "capacity"),
        ("pages", "count", 0, 17, "overfull"),
        ("pages", "count", 0, 256 + 4, "count has the impossible value 260"),
        ("pages", "has_home", 0, 1, "flags"),
        ("pages", "anchors", 1, 17, "anchors"),
        ("pages", "first", 1, 3, "out of order"),
        ("pages", "first", 1, 2**32 + 4, "first has the impossible value"),
        ("pages", "last", 1, 2**31 - 1, "out of order"),
        ("pages", "listed", 1, 2, "listed has the impossible value 2"),
        ("pages", "has_home", 1, 2, "flags"),
        ("pages", "balanced", 0, 1, "flags"),
        ("pages", "gaps", 1, 1, "out of order"),
        ("pages", "gaps", 1, 2, "out of order"),
        ("pages", "anchors", 3, 1, "sealed page"),
    ],
)
def test_forged_tables_are_refused(table, column, row, value, cause):
    options = {"format": "int4", "policy": "snapkv"}
    metadata, tensors = take_apart(saved(**options))
    assert make_cache(**options).from_bytes(put_together(metadata, tensors)).length() == 200
    tensors[table][column][row] = value
    with pytest.raises(SnapshotError, match=cause):
        make_cache(**options).from_bytes(put_together(metadata, tensors))


@pytest.mark.parametrize(
    ("forged", "cause"),
    [
        ({"layers": "horizon"}, "lacks the column length"),
        ({"layers": "length length"}, "column length twice"),
        ({"layers": "length"}, 'tensor "layers"'),
        ({"settings": "[]"}, "not a JSON object"),
        ({"settings": "{}"}, "lacks the setting layers"),
    ],
)
def test_forged_metadata_is_refused(cache, forged, cause):
    metadata, tensors = take_apart(cache.sequence().to_bytes())
    with pytest.raises(SnapshotError, match=f"damaged.*{cause}"):
        cache.from_bytes(put_together(metadata | forged, tensors))


def with_number(snapshot, attachment, offset, value):
    """Puts an int32 into an attachment of the only lane."""
    metadata, tensors = take_apart(snapshot)
    last_ones = ATTACHMENTS[ATTACHMENTS.index(attachment) :]
    start = offset - sum(max(tensors["lanes"][name][0], 0) for name in last_ones)
    tensors["blocks"][start : start + 4].view(np.int32)[0] = value
    return put_together(metadata, tensors)


@pytest.mark.parametrize(
    ("policy", "attachment", "offset", "value"),
    [
        ("snapkv", "query_moments", 0, 129),  # Samples in the query moments.
        ("snapkv", "policy_memory", 0, 65),  # Tokens remembered.
        ("snapkv", "policy_memory", 4, 3),  # Query heads.
        ("snapkv", "policy_memory", 16, 199),  # The first position remembered.
        ("tova", "policy_memory", 4, 0),
        ("expected_attention", "policy_memory", 4, -1),
        ("expected_attention", "policy_memory", 8, 3),
    ],
)
def test_forged_attachments_are_refused(policy, attachment, offset, value):
    options = {"format": "int4", "policy": policy, "rope": ROPE}
    with pytest.raises(SnapshotError, match=r"moments|policy"):
        make_cache(**options).from_bytes(with_number(saved(**options), attachment, offset, value))


@pytest.mark.parametrize(
    ("attachment", "offset", "value", "cause"),
    [
        ("balance", 0, 129, "balance"),  # Tokens remembered.
        ("balance", 64, 0x7FC00000, "balance"),  # A mean that is NaN.
        ("query_sample", 0, 65, "policy"),  # Rows.
        ("summaries", 0, 17, "summaries"),  # Their number.
        ("summaries", 64 + 256, 799, "summaries"),  # The first one's position.
    ],
)
def test_forged_balances_and_summaries_are_refused(attachment, offset, value, cause):
    cache = make_cache(format="int4", policy=tightkv.Policy("keydiff", summaries=16))
    seq = cache.sequence()
    seq.attend(0, *qkv(800))
    seq.evict(0.5)
    with pytest.raises(SnapshotError, match=cause):
        cache.from_bytes(with_number(seq.to_bytes(), attachment, offset, value))


@pytest.mark.parametrize(("offset", "cause"), [(4, "out of order"), (256, "anchor")])
def test_a_forged_packed_page_is_refused(offset, cause):
    cache = make_cache(sinks=0, recent=0)
    seq = cache.sequence()
    seq.append(0, *qkv(128)[1:])
    seq.retain(0, 0, range(0, 128, 2))
    metadata, tensors = take_apart(seq.to_bytes())
    tensors["blocks"][offset] = 200
    with pytest.raises(SnapshotError, match=cause):
        cache.from_bytes(put_together(metadata, tensors))


def test_one_policys_state_is_not_taken_for_anothers():
    metadata, tensors = take_apart(saved(policy="h2o"))
    settings = json.loads(metadata["settings"])
    settings["policy"]["name"] = "tova"
    with pytest.raises(SnapshotError, match="policy"):
        make_cache(policy="tova").from_bytes(
            put_together(metadata | {"settings": json.dumps(settings)}, tensors)
        )
