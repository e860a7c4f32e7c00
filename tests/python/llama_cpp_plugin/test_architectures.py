import pytest

from llama_cpp_plugin.twins import LEAVING, SERVING, layers
from tiny_gguf import WINDOW

# The global layers, and then the windowed ones, that have a cache of their own.
WINDOWED = {"gemma2": ([1, 3], [0, 2]), "gpt-oss": ([1, 3], [0, 2]), "gemma4": ([1, 3], [0, 2])}


def assert_leaves_only_windows(pair, name):
    full, windowed = WINDOWED[name]
    assert set(full) <= set(layers(SERVING, pair.ours.lines))
    assert layers(LEAVING, pair.ours.lines) == windowed
    assert all(SERVING.match(line) or "sliding window" in line for line in pair.ours.lines)


@pytest.mark.parametrize(
    ("name", "served"), [("llama", [0, 1]), ("wide", [0, 1]), ("qwen3", [0, 1]), ("lfm2", [1, 3])]
)
def test_prompts_and_single_tokens_match_stock(twins, name, served):
    pair = twins(name)
    for count in 1, 62, 1, 1, 190, 1, 1, 130:
        pair.feed(count)
    pair.generate(12)
    assert layers(SERVING, pair.ours.lines) == served


@pytest.mark.parametrize("swa_full", [False, True])
@pytest.mark.parametrize("name", WINDOWED)
def test_a_window_is_served_until_it_slides(twins, name, swa_full):
    pair = twins(name, swa_full=swa_full)
    pair.feed(WINDOW - 10)
    pair.generate(8)
    assert layers(SERVING, pair.ours.lines) == [0, 1, 2, 3]
    pair.may_leave = True
    pair.generate(30)
    pair.feed(300)  # Without swa_full, the window's cells are now reused.
    pair.probe()
    assert_leaves_only_windows(pair, name)


@pytest.mark.parametrize("name", WINDOWED)
def test_windowed_slots_are_copied_saved_and_shifted(twins, name, unified):
    pair = twins(name, n_seq_max=3, kv_unified=unified, n_ubatch=256, may_leave=True)
    pair.interleave({0: 200, 1: 40})
    pair.generate(10, 0, 1)
    pair.restore(pair.save(0), 2)
    pair.shift(0, 4, 60)
    pair.probe(0, 1, 2)
    pair.remove(1)
    pair.copy(2, 1)
    pair.remove(1, 230)
    pair.probe(0, 1, 2)
    assert_leaves_only_windows(pair, name)


def test_hybrid_slots_are_copied_saved_and_reused(twins, unified):
    pair = twins("lfm2", n_seq_max=3, kv_unified=unified)
    pair.interleave({0: 200, 1: 70})
    pair.copy(0, 2)
    pair.probe(0, 1, 2)
    state = pair.save(0)
    pair.remove(0)
    pair.feed(50, 0)
    pair.restore(state, 1)
    pair.probe(0, 1, 2)


@pytest.mark.parametrize("option", [{"offload_kqv": False}, {"flash": "auto"}, {"n_ubatch": 512}])
def test_other_context_options_are_served(twins, option):
    pair = twins(**option)
    pair.feed(400)
    pair.probe()
    assert layers(SERVING, pair.ours.lines) == [0, 1]
