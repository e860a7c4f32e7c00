"""What llama.cpp does to its cells. The twins compare every batch with stock's."""

import pytest


def test_parallel_sequences_interleave_in_a_batch(slots):
    slots.interleave({0: 200, 1: 3, 2: 70, 3: 130})
    slots.generate(10, 0, 1, 2, 3)
    slots.generate(3, 1, 3)
    slots.interleave({0: 1, 1: 150, 3: 1})
    slots.probe(0, 1, 2, 3)


@pytest.mark.parametrize("kept", [0, 1, 64, 100, 256, 299])
def test_a_suffix_is_replaced(slots, kept):
    slots.feed(300, 1)
    slots.feed(40, 2)
    slots.remove(1, kept)
    slots.probe(1, 2)


@pytest.mark.parametrize(("start", "stop"), [(0, 1), (0, 130), (64, 128), (70, 71), (5, 298)])
def test_tokens_are_removed_from_the_middle(slots, start, stop):
    slots.feed(300)
    slots.remove(0, start, stop)
    slots.probe(0)
    slots.feed(150, 1)  # Unified, these take the freed cells.
    slots.probe(0, 1)


def test_rejected_drafts_leave_no_trace(slots):
    slots.interleave({0: 170, 1: 50})
    for accepted in 0, 8, 3, 1, 7, 0, 0, 5:
        ends = slots.end(0), slots.end(1)
        slots.interleave({0: 9, 1: 9})
        slots.remove(0, ends[0] + 1 + accepted)
        slots.remove(1, ends[1] + 9 - accepted)
    slots.probe(0, 1)


def test_copies_go_their_own_ways(slots):
    slots.feed(250)
    slots.copy(0, 1)
    slots.copy(0, 2)
    slots.probe(0, 1)
    slots.remove(0, 100)
    slots.remove(1, 20, 90)
    slots.probe(0, 1)
    slots.remove(0)
    slots.feed(300)
    slots.probe(0, 1, 2)


def test_a_copy_replaces_what_a_slot_held(slots):
    slots.interleave({0: 150, 1: 300})
    slots.remove(1)
    slots.copy(0, 1)
    slots.copy(1, 3)
    slots.probe(1, 3)
    slots.probe(0)


@pytest.mark.parametrize(("start", "stop"), [(0, 100), (70, 200), (190, -1)])
def test_a_part_is_copied(twins, start, stop):
    pair = twins(n_seq_max=2, kv_unified=True)
    pair.feed(250)
    pair.copy(0, 1, start, stop)
    pair.probe(1)
    pair.probe(0, 1)


def test_a_sequence_is_joined_from_two_others(twins):
    pair = twins(n_seq_max=3, kv_unified=True)
    pair.interleave({0: 200, 1: 200})
    pair.copy(0, 2, 0, 90)
    pair.copy(1, 2, 90, -1)
    pair.probe(0, 1, 2)


def test_a_prompt_belongs_to_several_sequences(twins):
    pair = twins(n_seq_max=3, kv_unified=True)
    pair.feed(200, 0, 1, 2)
    pair.probe(0, 1, 2)


def test_one_sequence_is_kept(slots):
    slots.interleave({0: 150, 1: 150})
    slots.copy(1, 2)
    slots.probe(1, 2)
    slots.keep(2)
    slots.feed(200, 3)
    slots.probe(0, 1, 2, 3)


@pytest.mark.parametrize("data", [False, True])
def test_a_cleared_cache_starts_again(slots, data):
    for counts in {0: 300, 1: 100}, {0: 20, 1: 200, 2: 1}, {0: 300, 1: 100}:
        slots.interleave(counts)
        slots.probe(*counts)
        slots.clear(data)


def test_an_idle_sequence_outlasts_many_others(twins):
    pair = twins(n_seq_max=2, kv_unified=True, n_ctx=768)
    pair.feed(300, 1)
    pair.feed(150, 0)
    for count in 20, 500, 3, 280:
        pair.remove(1)
        pair.feed(count, 1)
    pair.probe(0, 1)


def test_a_full_cache_refuses_a_batch_and_goes_on(twins):
    pair = twins(n_ctx=256)
    pair.feed(250)
    assert pair.decode(pair.entries(7)) == [(1, None)] * 2
    pair.generate(6)
    pair.remove(0, 200)
    pair.probe()
