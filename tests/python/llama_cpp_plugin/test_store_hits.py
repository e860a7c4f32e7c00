"""What a new context takes from the store, for every kind of cache."""

import itertools

import numpy as np
import pytest

from llama_cpp_plugin.stored import BATCH, CHECKED, prompt, reused_in
from llama_cpp_plugin.twins import EXACT

DOCUMENT, QUESTION, ANOTHER = prompt(450), prompt(20, seed=1), prompt(30, seed=2)
SERVED = [
    "llama",
    "llama3",
    "phi3",
    "granite",
    "qwen3",
    "qwen3moe",
    "qwen2vl",
    "gemma2",
    "gpt-oss",
    "gemma4",
    "gemma4-per-layer",
]
RECURRENT = ["lfm2", "mamba", "qwen35"]
KINDS = [
    *((name, {}) for name in [*SERVED, "mpt", "deepseek2"]),
    *((name, {"swa_full": False}) for name in ["gemma2", "gpt-oss", "gemma4"]),
    *((name, {"flash": "off"}) for name in ["llama", "gemma2", "gpt-oss", "deepseek2"]),
    ("llama", {"type_k": "q8_0", "type_v": "q8_0", "tolerance": 1e-3}),
    ("llama", {"type_k": "f32", "type_v": "f32"}),
    ("llama", {"threads": 3}),
]


@pytest.mark.parametrize(("name", "options"), KINDS, ids=str)
def test_a_prompt_is_reused_up_to_its_last_shared_token(reader, name, options):
    assert reader(name, **options).read(DOCUMENT + QUESTION) == 0
    second = reader(name, **options)
    assert second.read(DOCUMENT + ANOTHER) == len(DOCUMENT) - CHECKED, second.news
    second.probe()
    assert not second.news


@pytest.mark.parametrize("batch", [3, 7, 64, 100, 512])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_batches_may_differ_from_those_that_stored_it(reader, name, batch):
    reader(name).read(DOCUMENT + QUESTION)
    second = reader(name, n_ubatch=batch, swa_full=False, n_ctx=2048)
    assert second.read(DOCUMENT + ANOTHER) >= len(DOCUMENT) - 2 * CHECKED
    second.probe()


def test_the_same_prompt_computes_only_its_last_token(reader):
    reader().read(DOCUMENT)
    assert reader().read(DOCUMENT) == len(DOCUMENT) - 1 - CHECKED


def test_every_branch_of_a_text_is_found(reader):
    texts = [DOCUMENT[:cut] + prompt(90, seed=cut) for cut in (300, 310, 305, 260, 20, 311)]
    for text in texts:
        reader().read(text)
    for text in texts:
        again = reader()
        assert again.read(text + QUESTION) == len(text) - CHECKED
        again.probe()


@pytest.mark.parametrize("name", ["llama", "gpt-oss"])
def test_generated_tokens_are_reused(reader, name):
    first, answer = reader(name, swa_full=False), prompt(160, seed=3)
    first.read(DOCUMENT)
    first.generate(answer)
    assert reader(name).read(DOCUMENT + answer + QUESTION) == len(DOCUMENT + answer) - CHECKED


def test_drafts_that_were_taken_back_do_no_harm(reader):
    first, answer = reader(), prompt(160, seed=3)
    first.read(DOCUMENT)
    for start in range(0, len(answer), 5):
        first.batch([(token, [0]) for token in answer[start : start + 5] + QUESTION[:9]], None)
        first.remove(0, len(DOCUMENT) + start + 5)
    assert reader().read(DOCUMENT + answer + ANOTHER) >= len(DOCUMENT + answer) - CHECKED - 16


def test_a_hit_goes_on_from_what_the_context_holds(reader):
    reader().read(DOCUMENT)
    second = reader()
    second.read(DOCUMENT[:150] + QUESTION)
    second.remove(0, 150)
    assert second.read(DOCUMENT[150:] + ANOTHER) == len(DOCUMENT) - 150 - CHECKED
    second.probe()


@pytest.mark.parametrize(
    ("name", "kv_unified"),
    [*itertools.product(["llama", "gemma2", "mpt"], [True, False]), ("deepseek2", True)],
)
def test_slots_of_one_batch_hit_and_miss_and_generate(reader, name, kv_unified):
    other = prompt(300, seed=4)
    reader(name).read(DOCUMENT)
    reader(name).read(other)
    slots = reader(name, n_seq_max=4, kv_unified=kv_unified)
    slots.read(QUESTION, 0)
    texts = {0: [5], 1: DOCUMENT + ANOTHER, 2: prompt(200, seed=5), 3: other + QUESTION}
    entries = [(token, [seq]) for seq, text in texts.items() for token in text]
    last = [
        i
        for i, entry in enumerate(entries)
        if entries[i + 1 : i + 2] == [] or entries[i + 1][1] != entry[1]
    ]
    assert slots.batch(entries, last) >= len(DOCUMENT + other) - 4 * CHECKED
    for seq in texts:
        slots.probe(seq)
    assert reader(name).read(texts[2] + QUESTION) == len(texts[2]) - CHECKED
    assert not slots.news


@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_model_reuses_whole_batches(reader, name):
    reader(name).read(DOCUMENT + QUESTION)
    second = reader(name, n_seq_max=3)
    second.read(QUESTION, 0)
    assert second.read(DOCUMENT + ANOTHER, 2) == (len(DOCUMENT) // BATCH - 1) * BATCH
    second.probe(2)
    second.probe(0)
    assert not second.news


@pytest.mark.parametrize("name", ["lfm2", "qwen35"])
def test_a_recurrent_model_skips_only_to_a_stored_state(reader, name):
    reader(name, n_ubatch=64).read(DOCUMENT)
    second = reader(name, n_ubatch=96)
    assert second.read(DOCUMENT) == 2 * 96  # Those that end at 192 and 384.
    second.probe()


@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_slots_of_one_batch_are_reused(reader, name, unified):
    texts = DOCUMENT, prompt(450, seed=4)
    entries = [(token, [seq]) for seq, text in enumerate(texts) for token in text]
    for reused in 0, (len(entries) // BATCH - 1) * BATCH:
        slots = reader(name, n_seq_max=2, kv_unified=unified)
        assert slots.batch(entries, [449, 899]) == reused
        slots.probe(0)
        slots.probe(1)


@pytest.mark.parametrize(
    ("name", "causal"),
    [("llama", True), ("qwen2vl", True), ("gemma2", False), ("gemma4-per-layer", False)],
)
def test_an_image_is_reused_only_if_it_is_the_same(reader, name, causal):
    def read_with_image(seed):
        pair = reader(name)
        pair.batch([(token, [0]) for token in DOCUMENT[:100]], [])
        pair.set_causal(causal)
        pair.decode_image(seed, 9)
        pair.set_causal(True)
        pair.read(DOCUMENT[100:])
        pair.probe()
        assert not pair.news
        return reused_in(pair.ours.lines)

    assert read_with_image(0) == 0
    assert read_with_image(0) == len(DOCUMENT) + 81 - CHECKED - 1
    assert read_with_image(1) == 100 - CHECKED


@pytest.mark.parametrize(("name", "reused"), [("llama", 4 * 95 - CHECKED), ("lfm2", 3 * 96)])
def test_a_host_may_want_logits_from_every_batch(reader, name, reused):
    batches = [DOCUMENT[start : start + BATCH] for start in range(0, 4 * BATCH, BATCH)]
    assert sum(map(reader(name).read, batches)) == 0
    second = reader(name)
    assert sum(map(second.read, batches)) + second.read(QUESTION) == reused
    second.probe()


def test_a_batch_that_wants_every_output_gets_them(reader):
    reader().read(DOCUMENT)
    assert reader().batch([(token, [0]) for token in DOCUMENT], None) == 0
    assert reader().batch([(token, [0]) for token in DOCUMENT], [50, 200, 449]) > 200


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in ["llama", "gemma2", "deepseek2-deep", "qwen35"]),
        ("llama", {"flash": "off"}),
        ("llama", {"type_k": "q8_0", "tolerance": 0.05}),
        ("llama", {"type_k": "q4_0", "type_v": "q4_0", "tolerance": 0.1}),
    ],
    ids=str,
)
@pytest.mark.parametrize("format", ["exact", "int4"])
def test_a_text_goes_on_being_stored_after_a_restore(reader, name, options, format):
    tolerance = 0.05 if format == "int4" else EXACT
    options = {"FORMAT": format, "tolerance": tolerance, "n_seq_max": 2} | options
    first = reader(name, swa_full=False, **options)
    first.read(DOCUMENT[: 2 * BATCH])
    second = reader(name, swa_full=False, **options)
    second.read(QUESTION, 0)
    second.restore_each(first.save(0), 1)
    second.read(DOCUMENT[2 * BATCH :], 1)
    assert reader(name, **options).read(DOCUMENT + QUESTION) >= (
        3 * BATCH if name in RECURRENT else len(DOCUMENT) - CHECKED
    )


@pytest.mark.parametrize("format", ["int8", "int4", "int3", "int2"])
@pytest.mark.parametrize("name", ["llama", "granite", "gemma2", "deepseek2"])
def test_a_hit_loses_no_more_than_a_miss(reader, name, format):
    losses = []
    for reused in 0, len(DOCUMENT) - CHECKED:
        pair = reader(name, FORMAT=format, tolerance=1, swa_full=False)
        assert pair.read(DOCUMENT + (ANOTHER if reused else QUESTION)) == reused
        pair.remove(0, len(DOCUMENT))
        pair.batch([(token, [0]) for token in prompt(200, seed=7)], None)
        losses.append(np.mean(pair.divergences[1:]))
        assert not pair.news
    assert losses[1] < 1.3 * losses[0]


def test_a_chat_that_comes_from_the_store_at_every_turn_does_not_decay(reader):
    options = {"FORMAT": "int4", "tolerance": 1, "n_ctx": 2048}
    kept, returning, chat = reader(STORE="", **options), reader(**options), []
    for turn in range(30):
        asked, answer = prompt(30, seed=turn), prompt(20, seed=100 + turn)
        returning.clear(False)
        assert returning.read(chat + asked) >= len(chat) - CHECKED - 16 - 64
        kept.read(asked)
        for pair in kept, returning:
            pair.generate(answer)
        chat += asked + answer
    losses = [np.mean(pair.divergences[-200:]) for pair in (kept, returning)]
    assert losses[1] < 1.3 * losses[0]
