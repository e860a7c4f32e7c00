"""Snapshots of sequences that have had tokens removed."""

import numpy as np
import pytest

import tightkv
from reference import contents, error, inv_freq, make_cache, qkv
from snapshot_files import decode, put_together, take_apart

ROPE = tightkv.Rope(inv_freq(48), interleaved=True)


def edited(cache: tightkv.Cache) -> tightkv.Sequence:
    """With sealed sinks, and with sealed, packed and open pages cut in two."""
    seq = cache.sequence()
    seq.attend(0, *qkv(500))
    seq.retain(0, 0, [position for position in range(500) if position < 200 or position % 3])
    for start, stop in [(480, 483), (250, 255), (100, 103), (90, 91), (1, 7)]:
        seq.remove(start, stop, close_gap=True)
    return seq


@pytest.mark.parametrize("format", ["exact", "int4"])
def test_it_goes_on_bit_for_bit_in_as_much_memory(format: str) -> None:
    first, second = (make_cache(format=format, rope=ROPE, policy="snapkv") for _ in range(2))
    seq = edited(first)
    loaded = second.from_bytes(seq.to_bytes())
    assert second.stats().bytes == first.stats().bytes
    step = qkv(200, seed=1)
    assert np.array_equal(loaded.attend(0, *step), seq.attend(0, *step))
    assert loaded.to_bytes() == seq.to_bytes()


def test_the_format_page_is_enough_to_decode_it() -> None:
    seq = edited(make_cache(format="int4", rope=ROPE))
    for decoded, read in zip(decode(seq.to_bytes())[0], seq.read(0, 0), strict=True):
        assert error(decoded, read) < 1e-5


def test_a_removed_token_is_not_in_the_file() -> None:
    _, k, v = qkv(60)
    seq = make_cache(dtype="float32").sequence()
    seq.append(0, k, v)
    seq.remove(30, 31)
    assert v[31].tobytes() in seq.to_bytes()
    assert v[30].tobytes() not in seq.to_bytes()


def test_a_store_takes_it_whole_and_even_then_as_no_prefix() -> None:
    cache = make_cache(rope=ROPE)
    store, seq = tightkv.PrefixStore(cache), cache.sequence()
    seq.attend(0, *qkv(300))
    seq.remove(70, 80, close_gap=True)
    assert store.put(range(290), seq, whole=True) == 290
    assert contents(store.get(range(290), whole=True)) == contents(seq)
    assert store.put(range(290), cache.from_bytes(seq.to_bytes())) == 0


@pytest.mark.parametrize(
    ("table", "column", "value", "cause"),
    [
        ("layers", "edited", 0, "an edited page, but no edits"),
        ("pages", "start", 60, "overfull"),
        ("pages", "start", 0, "cannot share"),
        ("pages", "anchors", 2, "cannot share"),
        ("pages", "turn", 1, "turned keys, but no RoPE"),
    ],
)
def test_impossible_edits_are_refused(table: str, column: str, value: int, cause: str) -> None:
    cache = make_cache(rope=tightkv.Rope.none())
    seq = cache.sequence()
    seq.attend(0, *qkv(300))
    seq.remove(20, 30, close_gap=True)
    metadata, tensors = take_apart(seq.to_bytes())
    assert tensors["pages"]["shares"].nonzero()[0].tolist() == [2]
    tensors[table][column][2 if table == "pages" else 0] = value
    with pytest.raises(tightkv.SnapshotError, match=cause):
        cache.from_bytes(put_together(metadata, tensors))
