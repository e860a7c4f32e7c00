"""Layers on another device, whose graphs come in pieces. `.ci/vulkan` builds what this needs."""

import os

import pytest

from llama_cpp_plugin.stored import BATCH, Reader, prompt
from llama_process import Worker

BACKEND = os.environ.get("TIGHTKV_VULKAN_BACKEND")
pytestmark = pytest.mark.skipif(not BACKEND, reason="TIGHTKV_VULKAN_BACKEND is not set")

DOCUMENT, QUESTION, ANOTHER = prompt(400), prompt(20, seed=1), prompt(30, seed=2)
# Every batch but the first, which is checked, and the last.
HIT = (len(DOCUMENT) // BATCH - 1) * BATCH


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    # ggml passes a software device over unless it is named.
    device = {"OTHER_BACKEND": BACKEND, "GGML_VK_VISIBLE_DEVICES": "0"}
    store = {"TIGHTKV_STORE": str(tmp_path_factory.mktemp("unused"))}
    with (
        Worker(plugin=False, environment=device) as stock,
        Worker(plugin=True, environment=device | store) as ours,
    ):
        yield stock, ours


@pytest.fixture
def on_device(processes, model, store):
    opened = []

    def open_reader(name, layers=99, **options):
        options = {"FORMAT": "exact", "STORE": store, "model": {"n_gpu_layers": layers}} | options
        opened.append(Reader(*processes, model(name), **options))
        return opened[-1]

    yield open_reader
    for each in opened:
        each.close()


def assert_no_trouble(pair):
    assert all("leaving any layers on the GPU" in line for line in pair.news), pair.news


@pytest.mark.parametrize(
    ("name", "layers", "options"),
    [
        *((name, 99, {}) for name in ["llama", "gpt-oss", "gemma4", "deepseek2", "qwen35"]),
        ("llama", 99, {"flash": "off"}),
        ("llama", 99, {"type_k": "q8_0", "type_v": "q8_0", "tolerance": 1e-3}),
        # These have pages too, and the CPU hands its large products to the device.
        ("llama", 2, {}),
        ("gemma2", 3, {"swa_full": False}),
        ("qwen3moe", 0, {}),
        ("lfm2", 3, {}),
    ],
    ids=str,
)
def test_whole_batches_are_reused(on_device, processes, name, layers, options):
    assert on_device(name, layers, **options).read(DOCUMENT + QUESTION) == 0
    second = on_device(name, layers, **options)
    assert second.read(DOCUMENT + ANOTHER) == HIT, second.news
    second.probe()
    assert_no_trouble(second)
    assert "Vulkan0 compute buffer" in processes[1].errors()


def test_generated_tokens_and_restored_ones_go_on_being_stored(on_device):
    first = on_device("llama", n_seq_max=2)
    first.read(DOCUMENT[:150])
    first.generate(DOCUMENT[150:200])
    first.restore_each(first.save(0), 1)
    first.read(DOCUMENT[200:], 1)
    second = on_device("llama")
    assert second.read(DOCUMENT + QUESTION) == HIT
    second.probe()


def test_a_restored_state_of_another_text_takes_no_names_from_its_cells(on_device):
    other = on_device("llama", STORE="")
    other.read(prompt(BATCH, seed=5))
    on_device("llama").read(DOCUMENT)
    pair = on_device("llama")
    pair.read(DOCUMENT[:BATCH])
    pair.restore_each(other.save(0), 0)
    assert pair.read(DOCUMENT[BATCH:]) == 0


def test_a_host_may_want_logits_from_every_batch(on_device):
    batches = [DOCUMENT[start : start + BATCH] for start in range(0, len(DOCUMENT) - BATCH, BATCH)]
    assert sum(map(on_device("llama").read, batches)) == 0
    second = on_device("llama")
    assert sum(map(second.read, batches)) + second.read(QUESTION) == HIT
