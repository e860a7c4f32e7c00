"""Saving and restoring a quantized cache loses nothing, however often and wherever."""

import numpy as np
import pytest

from llama_cpp_plugin.twins import assert_only_serves, divergence
from tiny_gguf import words

TURNS = 24
YARN = {"rope_scaling_type": 2, "rope_freq_scale": 0.25, "yarn_orig_ctx": 512}


def batch(seed, count, seq=0):
    return [(token, [seq]) for token in words(np.random.default_rng(seed), count)]


def chat(context, between=lambda context: context, shifts=False):
    """The logits of its last turns. `between` gives the context for each next one."""
    context.logits(batch(0, 300))
    found = []
    for turn in range(1, TURNS):
        if shifts and turn % 3 == 0:
            context.remove(0, 10, 17)
            context.move(0, 17, -1, -7)
        found.append(context.logits(batch(turn, 21)))
        context = between(context)
    return np.concatenate(found[TURNS // 2 :])


@pytest.mark.parametrize(
    ("name", "options", "shifts"),
    [
        ("llama", {}, False),
        ("llama", {}, True),
        ("phi3", YARN, True),
        ("granite", {}, False),
        ("gemma2", {}, False),
    ],
    ids=["plain", "shifted", "yarn", "padded_heads", "window"],
)
def test_a_chat_that_moves_to_a_new_context_at_each_turn(context, name, options, shifts):
    def ours():
        return context(name, plugin=True, FORMAT="int4", RECENT=16, **options)

    def move(old):
        new = ours()
        new.restore(old.save(0), 0)
        assert_only_serves(old.lines)
        old.close()
        return new

    expected = chat(context(name, plugin=False, **options), shifts=shifts)
    never_saved = divergence(expected, chat(ours(), shifts=shifts)).mean()
    assert divergence(expected, chat(ours(), move, shifts)).mean() < 1.2 * never_saved


@pytest.mark.parametrize("seq", [0, None], ids=["slot", "whole"])
def test_a_chat_whose_cells_other_chats_take_meanwhile(context, unified, seq):
    options = {"n_seq_max": 2, "kv_unified": unified}
    others = iter(range(100, 200))

    def swap_out(context):
        """The chat's next tokens then get lower cells than its last."""
        state = context.save(seq)
        context.remove(0)
        context.remove(1)
        context.logits(batch(next(others), 60, 1))
        context.restore(state, seq)
        context.remove(1)
        return context

    expected = chat(context(plugin=False, **options))
    never_saved, saved = (
        divergence(expected, chat(context(plugin=True, FORMAT="int4", **options), *between)).mean()
        for between in ([], [swap_out])
    )
    assert saved < 1.2 * never_saved


def test_stock_reads_an_int4_state_and_saves_it_with_its_pages(context):
    stock, ours, next_one = (context(plugin=p, FORMAT="int4") for p in (False, True, True))
    ours.logits(batch(0, 400))
    stock.restore(ours.save(0), 0)
    next_one.restore(stock.save(0), 0)
    expected = ours.logits(batch(1, 20))
    for other in stock, next_one:
        assert divergence(expected, other.logits(batch(1, 20))).mean() < 1e-4
    assert_only_serves(ours.lines + next_one.lines)


def test_a_state_with_no_marks_keeps_eight_bits(context):
    """Stock saves such states, and so did earlier releases, whose rows were rounded already."""
    stock, ours = context(plugin=False), context(plugin=True, FORMAT="int4")
    stock.logits(batch(0, 400))
    state = stock.save(0)
    for _ in range(10):
        ours.restore(state, 0)
        ours.logits(batch(2, 1))
        ours.remove(0, 400)
        state = ours.save(0)
    assert divergence(stock.logits(batch(1, 20)), ours.logits(batch(1, 20))).mean() < 1e-4
    assert ["at least 8 bits" in line for line in ours.lines] == [False, True]


def test_a_saved_token_is_labelled_with_its_id_and_position(context):
    ours, entries = context(plugin=True), batch(0, 200)
    ours.logits(entries[:-1])
    ours.move(0, 0, -1, 1000)
    ours.logits(entries[-1:])
    # Four parts, each with 12 bytes before its rows. Each of the 8 heads has 16 bits of a label.
    parts = np.frombuffer(ours.save(0)[-4 * (12 + 200 * 256) :], "<u2").reshape(4, -1)[:, 6:]
    bits = parts.reshape(4, 200, 2, 64)[..., 4:20].transpose(1, 0, 2, 3).reshape(200, 128) & 1
    where, rest = np.packbits(bits, axis=1, bitorder="little").view("<u8").T
    assert (where >> 43).tolist() == [token + 1 for token, _ in entries]
    assert (rest & 0xFFFFFFFF).tolist() == list(range(1001, 1201))
