"""Which pages decoding reads. A zero query weighs alike all that it reads, and so shows them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tightkv
from reference import FORMATS, PAGE, attend_lanes, contents, error, expected_step, make_cache, qkv

PAGES = 250
FEWEST = 24
TOKENS = PAGES * PAGE
INTERVAL = 32
NEEDLES = [7, 23, 41, 58, 80]  # Pages. A query finds the nth by its nth channel.


def long_sequence(kv_heads=1, **options):
    """A value's one channel is the number of its page."""
    options = {"working_set": 0.1, "policy": "keydiff", "value_dim": 256, "sinks": 0, **options}
    seq = make_cache(kv_heads=kv_heads, **options).sequence()
    k = qkv(TOKENS, kv_heads=kv_heads)[1]
    k[:, :, : len(NEEDLES)] = 0
    for channel, page in enumerate(NEEDLES):
        k[page * PAGE + 20, :, channel] = 24
    v = np.eye(256, dtype=np.float32)[np.arange(TOKENS) // PAGE]
    seq.append(0, k, v[:, None].repeat(kv_heads, 1))
    return seq


def call(*needles, heads=1, kv_heads=1):
    """A token for each needle, whose last head seeks it. None seeks nothing."""
    q, k, v = (
        np.zeros((len(needles), *shape), np.float32)
        for shape in ((heads, 64), (kv_heads, 64), (kv_heads, 256))
    )
    for token, needle in enumerate(needles):
        if needle is not None:
            q[token, -1, needle] = 6
    return q, k, v


def pages_read(seq, heads=1, kv_heads=1):
    """By the last KV head, in the next step."""
    out = seq.fork().attend(0, *call(None, heads=heads, kv_heads=kv_heads))
    return set(np.flatnonzero(out[0, -1] > 0.25 / PAGES).tolist())


def reads_everything(seq):
    return len(pages_read(seq)) >= 0.8 * PAGES


def ask(seq, *needles, **shape):
    seq.attend(0, *call(*needles * INTERVAL, **shape))


@pytest.mark.parametrize("heads", [1, 3, 8])
@pytest.mark.parametrize("format", FORMATS)
def test_a_step_reads_what_the_question_weighed_and_what_follows_it(isa, format, heads):
    seq = long_sequence(format=format, skip_values=True)
    ask(seq, 0, 2, 3, heads=heads)
    read = pages_read(seq, heads)
    assert read >= {0, 7, 8, 41, 42, 58, 59, PAGES - 1}
    assert len(read) <= 0.1 * PAGES + 4


@given(
    share=st.sampled_from([0.01, 0.1, 0.5]),
    threads=st.sampled_from([1, 2, 7]),
    heads=st.sampled_from([1, 4]),
    seed=st.integers(0, 9),
)
def test_a_step_is_attention_over_the_pages_that_it_reads(share, threads, heads, seed):
    seq = long_sequence(working_set=share, format="exact", dtype="float32", threads=threads)
    q = qkv(21, heads, seed=seed)[0]
    q[:, :, : len(NEEDLES)] = 0
    seq.attend(0, q[:20], *call(*[None] * 20)[1:])
    read = pages_read(seq, heads)
    assert 0 <= len(read) - max(share * PAGES, FEWEST) <= 4
    out = seq.attend(0, q[20:], *call(None)[1:])
    lane = seq.read(0, 0)
    seen = np.isin(lane[0] // PAGE, [*read, PAGES])
    assert error(out, attend_lanes(q[20:], [[x[seen] for x in lane]], seq.length())[0]) < 1e-5


def test_the_pages_are_those_that_float64_weighs_most(isa):
    seq = long_sequence(format="exact", working_set=0.2)
    q = 3 * qkv(INTERVAL, heads=2, seed=1)[0]
    seq.attend(0, q, *call(*[None] * INTERVAL)[1:])
    keys = seq.read(0, 0)[1][:TOKENS].astype(np.float64)
    weights = np.exp(q.reshape(-1, 64) @ keys.T / 8).reshape(-1, PAGES, PAGE).sum(-1)
    most = (weights / weights.sum(-1, keepdims=True)).max(0)
    assert pages_read(seq, heads=2) >= set(np.argsort(-most)[:8].tolist())


def test_a_head_also_reads_what_another_has_found():
    seq = long_sequence(kv_heads=2)
    q, k, v = call(*[0] * INTERVAL, heads=2, kv_heads=2)
    q[:, 0, 3] = 6
    seq.attend(0, q, k, v)
    assert pages_read(seq, 2, 2) >= {NEEDLES[0], NEEDLES[3], NEEDLES[3] + 1}
    out = seq.attend(0, q[:1], k[:1], v[:1])
    assert out[0].argmax(-1).tolist() == [NEEDLES[3], NEEDLES[0]]


def test_a_full_pass_comes_after_each_interval():
    seq = long_sequence()
    ask(seq, None)
    full = []
    for token in range(1, 100):
        full += [token] * reads_everything(seq)
        seq.attend(0, *call(None))
    assert full == [32, 64, 96]


@pytest.mark.parametrize("heads", [1, 4])
def test_a_head_that_turns_to_another_fact_finds_it_at_once(heads):
    seq = long_sequence()
    ask(seq, 0, heads=heads)
    for needle in 0, 3, 3, 1, 4, 2, 0:
        assert seq.attend(0, *call(needle, heads=heads))[0, -1, NEEDLES[needle]] > 0.9


def test_a_draft_and_a_query_alone_read_everything():
    seq = long_sequence()
    ask(seq, None)
    q, k, v = qkv(3, value_dim=256)
    expected = expected_step(seq, 0, q, k, v)[0]
    assert error(seq.attend(0, q, k, v), expected) < 0.02
    assert error(seq.attend(0, q[-1:]), expected[-1:]) < 0.02


@pytest.mark.parametrize(
    ("tokens", "options"),
    [(4000, {}), (TOKENS, {"window": 5000}), (TOKENS, {"working_set": 1})],
    ids=["short", "window", "whole"],
)
def test_these_are_as_without_one(tokens, options):
    q, k, v = qkv(tokens + 40)
    outputs = []
    for share in options.get("working_set", 0.1), None:
        seq = make_cache(**options | {"working_set": share}).sequence()
        seq.append(0, k[:tokens], v[:tokens])
        steps = (slice(t, t + 1) for t in range(tokens, tokens + 40))
        outputs.append([seq.attend(0, q[at], k[at], v[at]).tobytes() for at in steps])
    assert outputs[0] == outputs[1]


def test_forks_and_the_rows_of_a_batch_choose_for_themselves():
    cache = make_cache(working_set=0.1, value_dim=256, sinks=0)
    first = cache.from_bytes(long_sequence(policy=None).to_bytes())
    ask(first, 0)
    second, third = first.fork(), first.fork()
    rows = [1] * INTERVAL + [4] * INTERVAL + [0]
    cache.attend(0, [first, second, third], *call(*rows), [INTERVAL, INTERVAL, 1])
    assert [pages_read(seq) & {7, 23} for seq in (first, second, third)] == [{23}, set(), {7}]
    assert 80 in pages_read(second)


EDITS = {
    "rollback": lambda seq: seq.rollback(3),
    "remove": lambda seq: seq.remove(100, 230),
    "close a gap": lambda seq: seq.remove(100, 230, close_gap=True),
    "evict": lambda seq: seq.evict(0.9),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_followed_by_a_full_pass_and_a_new_choice(isa, edit):
    seq = long_sequence(rope=tightkv.Rope.none())
    seq.protect([page * PAGE + 20 for page in NEEDLES])
    ask(seq, 0)
    EDITS[edit](seq)
    assert reads_everything(seq)
    for _ in range(INTERVAL + 1):
        assert seq.attend(0, *call(3))[0, 0, NEEDLES[3]] > 0.9
    assert NEEDLES[3] in pages_read(seq)
    assert not reads_everything(seq)


@pytest.mark.parametrize("shares", [(0.1, None), (None, 0.1)])
def test_snapshots_and_stores_do_not_depend_on_it(shares, tmp_path):
    options = {"identity": "a", "policy": "keydiff", "value_dim": 256, "sinks": 0}
    writer, reader = (make_cache(working_set=share, **options) for share in shares)
    seq = writer.from_bytes(long_sequence(identity="a").to_bytes())
    ask(seq, 0)
    loaded = reader.from_bytes(seq.to_bytes())
    assert contents(loaded) == contents(seq)
    assert reads_everything(loaded)
    tightkv.PrefixStore(writer, tmp_path).put(range(seq.length()), seq)
    assert tightkv.PrefixStore(reader, tmp_path).get(range(TOKENS)).length() >= TOKENS - PAGE


@pytest.mark.parametrize("share", [0, -0.1, 1.001, 10, float("nan"), float("inf")])
def test_a_share_outside_the_range_is_refused(share):
    with pytest.raises(ValueError, match=r"working_set is .*at most 1, such as 0\.1"):
        make_cache(working_set=share)


@pytest.mark.parametrize("share", ["0.1", [0.1]])
def test_a_share_is_a_number(share):
    with pytest.raises(TypeError, match="working_set"):
        make_cache(working_set=share)


def test_a_layer_that_wants_many_pages_takes_places_from_one_that_wants_few():
    seq = make_cache(layers=2, working_set=0.2, value_dim=256, sinks=0).sequence()
    k = np.zeros((TOKENS, 1, 64), np.float32)
    k[20 :: 5 * PAGE, 0, 0] = k[20, 0, 1] = 24
    for layer in 0, 1:
        seq.append(layer, k, np.eye(256, dtype=np.float32)[np.arange(TOKENS) // PAGE, None])
    for layer in 0, 1, 0, 1:
        seq.attend(layer, *call(*[layer] * INTERVAL))
    many, few = (np.sum(seq.attend(layer, *call(None)) > 0.25 / PAGES) for layer in (0, 1))
    assert many > 1.5 * few
    assert many + few == pytest.approx(2 * (0.2 * PAGES + 3), abs=3)
