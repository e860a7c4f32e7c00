"""Caches whose tensors are not float16 rows: latent, by channel, or quantized."""

import numpy as np
import pytest

from llama_cpp_plugin.test_random_operations import SEQUENCES, Mixer
from llama_cpp_plugin.twins import SERVING, assert_only_serves, divergence, layers
from tiny_gguf import words

QUANTIZED = ["q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl", "f8_e4m3"]
OFF = {"flash": "off"}


def both(type):
    return {"type_k": type, "type_v": type}


FORMS = {
    "latent": ("deepseek2", {}),
    "latent_unfused": ("deepseek2", OFF),
    "unfused": ("llama", OFF),
    "q8_0": ("llama", both("q8_0")),
    "q8_0_keys": ("llama", {"type_k": "q8_0"}),
    "q8_0_keys_unfused": ("qwen3", {"type_k": "q8_0"} | OFF),
    "q8_0_values": ("llama", {"type_v": "q8_0"}),
    "q8_0_latent": ("deepseek2", both("q8_0")),
}
each_form = pytest.mark.parametrize(("name", "options"), FORMS.values(), ids=FORMS)


def tolerance(options):
    """Stock's own rounding, which `exact` is spared."""
    return 3e-3 if "q8_0" in options.values() else 1e-5


def text(seed, count, seq=0):
    return [(token, [seq]) for token in words(np.random.default_rng(seed), count)]


@each_form
def test_any_order_of_operations_matches_stock(twins, unified, name, options):
    slots = {"n_seq_max": len(SEQUENCES), "kv_unified": unified, "threads": 2}
    pair = twins(name, tolerance=tolerance(options), **slots, **options)
    mixer = Mixer(pair)
    for _ in range(60):
        mixer.step()
    pair.probe(*SEQUENCES)


@pytest.mark.parametrize("swa_full", [False, True])
@pytest.mark.parametrize("name", ["gemma2", "gpt-oss", "gemma4", "gemma4-two-sizes"])
@pytest.mark.parametrize("options", [OFF, both("q8_0")], ids=["unfused", "q8_0"])
def test_windows_caps_sinks_and_shared_layers(twins, name, swa_full, options):
    pair = twins(name, swa_full=swa_full, n_seq_max=2, tolerance=tolerance(options), **options)
    pair.interleave({0: 330, 1: 40})
    pair.restore(pair.save(0), 1)
    pair.shift(0, 4, 60)
    pair.probe(0, 1)
    assert layers(SERVING, pair.ours.lines) == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["granite", "qwen35", "deepseek2-one-layer"])
def test_odd_heads_hybrids_and_lone_layers_without_flash_attention(twins, name, unified):
    pair = twins(name, n_seq_max=2, kv_unified=unified, **OFF)
    for _ in range(3):
        pair.interleave({0: 70, 1: 30})
    pair.restore(pair.save(0), 1)
    pair.probe(0, 1)


@each_form
@pytest.mark.parametrize("started", [False, True])
def test_stock_and_the_plugin_read_each_others_slots(twins, name, options, started):
    writers = twins(name, n_seq_max=2, kv_unified=True, tolerance=tolerance(options), **options)
    for _ in range(3):
        writers.interleave({0: 100, 1: 50})
    readers = twins(name, n_seq_max=2, kv_unified=True, tolerance=tolerance(options), **options)
    if started:
        readers.feed(20, 1)
    readers.restore(writers.save(0)[::-1], 0)
    readers.probe()


@pytest.mark.parametrize("type", QUANTIZED)
def test_the_error_is_no_larger_than_that_of_the_type_asked_for(context, type):
    def answers(**options):
        one = context(**options)
        one.logits(text(0, 400), [])
        return one.logits(text(1, 100)), one.lines

    expected, _ = answers(plugin=False)
    stock, _ = answers(plugin=False, **both(type))
    for asked in {}, {"FORMAT": "int2"}:
        ours, lines = answers(plugin=True, **both(type), **asked)
        assert_only_serves(lines)
        print(type, divergence(expected, ours).mean() / divergence(expected, stock).mean())
        assert divergence(expected, ours).mean() < divergence(expected, stock).mean()


@pytest.mark.parametrize(
    ("options", "format"),
    [
        (both("q4_0"), "int4"),
        (both("q4_0") | {"FORMAT": "int8"}, "int8"),
        ({"type_k": "q8_0", "FORMAT": "int4"}, "int8, with values in int4"),
        ({"type_v": "q4_0"}, "int8, with values in int4"),
    ],
)
def test_a_type_sets_the_default_format_and_the_coarsest(context, options, format):
    ours = context(plugin=True, **options)
    ours.logits(text(0, 3))
    assert SERVING.match(ours.lines[0])[3] == format


TRIPS = {type: ("llama", both(type)) for type in QUANTIZED} | FORMS
TRIPS["latent_int4"] = "deepseek2-deep", {"FORMAT": "int4"}
TRIPS["q4_0_in_int8"] = "llama", both("q4_0") | {"FORMAT": "int8"}
TRIPS["q8_0_keys_beside_int4"] = "llama", {"type_k": "q8_0", "FORMAT": "int4"}
TRIPS["unfused_int4"] = "llama", {"FORMAT": "int4"} | OFF


@pytest.mark.parametrize(("name", "options"), TRIPS.values(), ids=TRIPS)
def test_saving_and_restoring_again_and_again_changes_nothing(context, name, options):
    def answer(state):
        reader = context(name, plugin=True, RECENT=0, **options)
        reader.restore(state, 0)
        return reader.logits(text(99, 30))

    ours, states = context(name, plugin=True, RECENT=0, n_seq_max=2, **options), []
    ours.logits(text(0, 324), [])
    for trip in range(24):
        state = ours.save(0)
        if trip % 8 == 0:
            ours = context(name, plugin=True, RECENT=0, n_seq_max=2, **options)
        ours.clear(False)
        ours.restore(state, 1)
        ours.copy(1, 0)
        ours.logits(text(trip, 5), [])
        ours.remove(0, 324)
        states.append(state)
    assert_only_serves(ours.lines)
    options = options | {"n_seq_max": 2}
    assert divergence(answer(states[2]), answer(states[-1])).mean() < 1e-6


@pytest.mark.parametrize(
    ("name", "options"),
    [("deepseek2", {"FORMAT": "int4"}), ("llama", both("q4_0")), ("phi3", {"type_k": "q4_0"})],
)
def test_shifts_leave_the_pages_as_they_are(context, name, options):
    ours = context(name, plugin=True, RECENT=0, **options)
    ours.logits(text(0, 400), [])
    answers = []
    for distance in [0, *[17, 100, -117] * 4]:
        ours.move(0, -1, -1, distance)
        end = ours.end()
        answers.append(ours.logits(text(1, 20)))
        ours.remove(0, end)
    assert max(divergence(answers[0], each).mean() for each in answers) < 1e-4
    assert_only_serves(ours.lines)
