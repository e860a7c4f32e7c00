"""States are saved and restored in llama.cpp's own format."""

import pytest


def test_a_whole_context_goes_back_to_its_state(slots):
    slots.interleave({0: 250, 1: 100})
    slots.copy(0, 2)
    slots.generate(2, 0, 1, 2)
    state = slots.save()
    for _ in range(2):
        slots.remove(0, 30)
        slots.interleave({0: 200, 1: 20, 3: 60})
        slots.restore(state)
        slots.probe(0, 1, 2, 3)


def test_saving_changes_nothing(slots):
    slots.interleave({0: 250, 1: 100})
    stock, ours = slots.save(0)
    assert len(ours) == len(stock)
    assert slots.ours.save(0) == ours
    slots.probe(0, 1)


@pytest.mark.parametrize("target", [0, 1, 3], ids=["itself", "busy", "empty"])
def test_a_sequence_is_restored_into_any_slot(slots, target):
    slots.interleave({0: 250, 1: 100})  # Unified, their cells alternate.
    state = slots.save(0)
    slots.remove(0, 100)
    slots.feed(70)
    slots.restore(state, target)
    slots.probe(0, 1, 3)


def test_a_restored_sequence_is_saved_or_cut_before_any_batch(slots):
    slots.feed(250)
    slots.restore(slots.save(0), 1)
    slots.restore(slots.save(1), 2)
    slots.remove(1, 90)
    slots.remove(0)
    slots.probe(1)
    slots.probe(2)


def test_states_with_a_common_prefix_stay_apart(slots):
    slots.feed(200)
    states = []
    for count in 1, 1, 80:
        slots.remove(0, 200)
        slots.feed(count)
        states.append(slots.save(0))
    slots.clear(True)
    for seq, state in enumerate(states):
        slots.restore(state, seq)
    slots.probe(0, 1, 2)


def test_a_state_with_holes_is_restored(slots):
    slots.feed(300)
    slots.remove(0, 50, 120)
    slots.restore(slots.save(0), 1)
    slots.probe(0, 1)


def test_a_state_moves_to_another_context(twins):
    first, second = twins(), twins()
    first.feed(250)
    state = first.save(0)
    first.close()
    second.restore(state, 0)
    second.probe()


@pytest.mark.parametrize("seq", [None, 1], ids=["whole", "sequence"])
def test_stock_and_the_plugin_read_each_others_files(slots, tmp_path, seq):
    slots.interleave({0: 100, 1: 250})
    slots.stock.save_file(tmp_path / "stock", seq)
    slots.ours.save_file(tmp_path / "ours", seq)
    for for_stock, for_us in ("stock", "ours"), ("stock", "stock"), ("ours", "stock"):
        slots.clear(True)
        slots.stock.load_file(tmp_path / for_stock, seq)
        slots.ours.load_file(tmp_path / for_us, seq)
        assert slots.ours.end(1) == 250
        slots.probe(0, 1)
