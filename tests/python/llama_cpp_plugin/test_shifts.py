"""llama.cpp turns cached keys in place when their positions change."""

import pytest

LINEAR = {"rope_scaling_type": 1, "rope_freq_scale": 0.25}
YARN = {"rope_scaling_type": 2, "rope_freq_scale": 0.25, "yarn_orig_ctx": 512}


def shift_again_and_again(pair):
    for _ in range(4):
        pair.feed(256 - pair.end())
        pair.shift(0, 5, 130)
        pair.probe()


@pytest.mark.parametrize("options", [{}, LINEAR], ids=["plain", "linear"])
@pytest.mark.parametrize("name", ["llama", "llama3", "granite", "qwen3", "phi3"])
def test_a_full_context_shifts_again_and_again(twins, name, options):
    shift_again_and_again(twins(name, n_ctx=256, **options))


@pytest.mark.parametrize("name", ["llama", "phi3"])
def test_a_shift_that_also_scales_keys_is_followed(twins, name):
    """Under YaRN, llama.cpp multiplies every cached key by YaRN's factor at each shift."""
    shift_again_and_again(twins(name, n_ctx=256, **YARN))


def test_a_shift_before_every_batch_is_no_sliding_window(twins):
    pair = twins()
    pair.feed(200)
    for _ in range(12):
        pair.shift(0, 4, 24)
        pair.feed(20)


def test_a_hole_before_every_batch_is_no_sliding_window(slots):
    slots.feed(300)
    for start in range(20, 260, 20):
        slots.remove(0, start, start + 3)
        slots.feed(5)


def test_positions_are_divided_as_self_extend_does(twins):
    pair = twins()
    for start in 0, 64, 128:
        pair.feed(256)
        pair.divide(0, start, -1, 4)
        pair.probe()


def test_a_shift_leaves_other_slots_alone(slots):
    slots.interleave({0: 200, 1: 300, 2: 100})
    slots.shift(1, 10, 150)
    slots.probe(0)
    slots.shift(2, 0, 1)
    slots.probe(0, 1, 2)


def test_chunks_are_reused_at_new_positions(slots):
    """What --cache-reuse does: several chunks move, each by its own distance."""
    slots.interleave({0: 400, 1: 60})
    slots.remove(0, 30, 50)
    slots.move(0, 50, 170, -20)
    slots.remove(0, 170, 230)
    slots.move(0, 230, 350, -80)
    slots.remove(0, 350)
    slots.probe(0, 1)


def test_tokens_move_up(slots):
    slots.feed(200)
    slots.move(0, 80, -1, 500)
    slots.probe(0)


def test_a_copy_shifts(slots):
    slots.feed(250)
    slots.copy(0, 1)
    slots.generate(2, 0, 1)
    slots.shift(1, 4, 100)
    slots.probe(0, 1)


def test_a_shifted_sequence_is_cut_copied_and_saved(slots):
    slots.feed(300)
    slots.shift(0, 4, 100)
    slots.feed(100)
    slots.remove(0, 150)
    slots.copy(0, 1)
    slots.probe(0, 1)
    slots.restore(slots.save(1), 2)
    slots.probe(0, 1, 2)
