import pytest

from llama_cpp_plugin.twins import SERVING, layers
from tiny_gguf import WINDOW

# Layers 0 and 2 have a window. Layers 4 and 5 of gemma4 read the caches of 2 and 3.
WINDOWED = ["gemma2", "gpt-oss", "gemma4"]


@pytest.mark.parametrize("name", ["llama", "wide", "granite", "qwen3", "lfm2"])
def test_prompts_and_single_tokens_match_stock(twins, name):
    pair = twins(name)
    for count in 1, 62, 1, 1, 190, 1, 1, 130:
        pair.feed(count)
    pair.generate(12)
    assert layers(SERVING, pair.ours.lines) == ([1, 3] if name == "lfm2" else [0, 1])


@pytest.mark.parametrize("name", ["llama", "gemma4"])
def test_only_some_tokens_have_logits(twins, name, unified):
    """In layers that write no cache, llama.cpp may then leave the other tokens out."""
    pair = twins(name, n_seq_max=2, kv_unified=unified)
    pair.batch(pair.entries(300), [299])
    pair.logits(pair.entries(50, [1]), [])
    for outputs in [39, 79], [3, 4, 20, 70], [60], [0]:
        pair.batch(pair.entries(40) + pair.entries(40, [1]), outputs)
    pair.probe(0, 1)


@pytest.mark.parametrize("swa_full", [False, True])
@pytest.mark.parametrize("name", WINDOWED)
def test_a_window_is_served_as_it_slides(twins, name, swa_full):
    pair = twins(name, swa_full=swa_full)
    pair.feed(WINDOW - 10)
    pair.generate(8)
    pair.generate(30)
    pair.feed(300)  # Without swa_full, the window's cells are now reused.
    pair.probe()
    assert layers(SERVING, pair.ours.lines) == [0, 1, 2, 3]


@pytest.mark.parametrize("name", WINDOWED)
def test_windowed_slots_are_copied_saved_and_shifted(twins, name, unified):
    pair = twins(name, n_seq_max=3, kv_unified=unified, n_ubatch=256)
    pair.interleave({0: 200, 1: 40})
    pair.generate(10, 0, 1)
    pair.restore(pair.save(0), 2)
    pair.shift(0, 4, 60)
    pair.probe(0, 1, 2)
    pair.remove(1)
    pair.copy(2, 1)
    pair.remove(1, 230)
    pair.probe(0, 1, 2)
    assert layers(SERVING, pair.ours.lines) == [0, 1, 2, 3]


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
