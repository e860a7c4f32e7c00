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
        assert slots.stock.load_file(tmp_path / for_stock, seq)
        assert slots.ours.load_file(tmp_path / for_us, seq)
        assert slots.ours.end(1) == 250
        slots.probe(0, 1)


@pytest.mark.parametrize("share", [0.001, 0.1, 0.3, 0.6, 0.999])
def test_a_truncated_file_fails_as_in_stock_and_costs_no_other_slot(twins, tmp_path, share):
    # With a unified cache, stock llama.cpp itself aborts on such a file.
    slots = twins(n_seq_max=4, kv_unified=False)
    slots.interleave({0: 250, 1: 100})
    slots.ours.save_file(tmp_path / "whole", 0)
    whole = (tmp_path / "whole").read_bytes()
    (tmp_path / "cut").write_bytes(whole[: int(share * len(whole))])
    assert slots.load_file(tmp_path / "cut", 2) == [False, False]
    assert slots.load_file(tmp_path / "whole", 3) == [True, True]
    slots.probe(0, 1, 2, 3)


def test_another_models_file_fails_as_in_stock(twins, tmp_path):
    other, pair = twins("granite", n_seq_max=2), twins(n_seq_max=2)
    other.feed(50)
    other.ours.save_file(tmp_path / "state", 0)
    pair.feed(100)
    assert pair.load_file(tmp_path / "state", 1) == [False, False]
    pair.probe(0, 1)


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_state_kept_on_the_device_is_restored_after_a_window_has_slid(twins, name):
    pair = twins(name)
    pair.feed(60)
    states = pair.save_on_device(0)
    pair.feed(300)
    for context, state in zip((pair.stock, pair.ours), states, strict=True):
        context.restore_on_device(state, 0)
    assert pair.ours.end() == 60
    pair.probe()
