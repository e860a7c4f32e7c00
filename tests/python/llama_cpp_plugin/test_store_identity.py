"""What must never come from the store."""

import os
import shutil
import time
from pathlib import Path

import gguf
import numpy as np
import pytest

import tiny_gguf
from llama_cpp_plugin.stored import CHECKED, end, prompt, worker_with
from llama_process import bytes_read_by
from systems import linux_only

DOCUMENT, QUESTION = prompt(300), prompt(20, seed=1)
HIT = len(DOCUMENT) - CHECKED - 1
UNMAPPED = {"model": {"load_mode": 0}}


@pytest.fixture
def own_model(model, tmp_path):
    return Path(shutil.copy(model("llama"), tmp_path))


def change_one_bit(path, name):
    """In place, and with the file's times put back."""
    before = path.stat()
    [tensor] = [each for each in gguf.GGUFReader(path, "r+").tensors if each.name == name]
    tensor.data.view(np.uint8).flat[100] ^= 1
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("options", [{}, UNMAPPED], ids=["mapped", "read"])
@pytest.mark.parametrize(
    "tensor", ["blk.0.ffn_up.weight", "blk.1.ffn_down.weight", "output.weight"]
)
def test_one_bit_of_the_weights_makes_another_model(reader, own_model, tensor, options):
    reader(own_model, **options).read(DOCUMENT)
    change_one_bit(own_model, tensor)
    assert reader(own_model, **options).read(DOCUMENT) == 0
    change_one_bit(own_model, tensor)
    assert reader(own_model, **options).read(DOCUMENT) == HIT


def test_a_copy_of_the_model_is_the_same_model_however_it_is_loaded(reader, own_model):
    reader().read(DOCUMENT)
    assert reader(own_model, **UNMAPPED).read(DOCUMENT) == HIT


@linux_only
def test_a_restart_does_not_hash_the_model_again_unless_it_has_changed(
    reader, model, store, tmp_path
):
    path = Path(shutil.copy(model("llama"), tmp_path))
    with path.open("ab") as file:
        file.truncate(size := 64 << 20)
    time.sleep(2.1)  # A newer file could change again and keep its times.

    def start():
        with worker_with(store) as process:
            pair = reader(path, process=process)
            before = bytes_read_by(process.child.pid)
            reused = pair.read(DOCUMENT)
            was_hashed = bytes_read_by(process.child.pid) - before > size
            end(process)
        return was_hashed, reused

    assert start() == (True, 0)
    assert start() == (False, HIT)
    change_one_bit(path, "output.weight")
    assert start() == (True, 0)


def test_a_model_that_is_overwritten_in_use_stores_nothing(reader, own_model):
    first = reader(own_model)
    first.read(QUESTION)
    first.clear(False)
    original = own_model.read_bytes()
    change_one_bit(own_model, "output.weight")
    os.utime(own_model)
    first.read(DOCUMENT)
    assert "has been written to" in first.news[0]
    with own_model.open("r+b") as file:
        file.write(original)
    assert reader(own_model).read(DOCUMENT) == 0


@pytest.mark.parametrize(
    "options",
    [
        {"rope_freq_base": 10_001},
        {"rope_freq_scale": 0.999},
        {"rope_scaling_type": 2, "rope_freq_scale": 0.5},
        {"FORMAT": "int8", "tolerance": 1e-3},
        {"VALUE_FORMAT": "int8", "tolerance": 1e-3},
        {"flash": "off"},
        {"type_k": "bf16", "type_v": "bf16"},
    ],
    ids=str,
)
def test_other_settings_have_entries_of_their_own(reader, options):
    reader().read(DOCUMENT)
    assert reader(**options).read(DOCUMENT) == 0
    assert reader(**options).read(DOCUMENT) == HIT
    assert reader().read(DOCUMENT) == HIT


def test_adapters_and_their_scales_count(reader, tmp_path):
    first, second = (tiny_gguf.write_adapter(tmp_path / f"{n}.gguf", seed=n) for n in (0, 1))
    pair = reader()
    pair.read(DOCUMENT)
    for adapter, scale, reused in (first, 1, 0), (second, 1, 0), (first, 1.001, 0), (first, 1, HIT):
        pair.clear(False)
        pair.set_adapter(adapter, scale)
        assert pair.read(DOCUMENT) == reused
    assert not pair.news


def test_an_adapter_that_starts_half_way_is_part_of_the_past(reader, tmp_path):
    adapter = tiny_gguf.write_adapter(tmp_path / "adapter.gguf")
    always, later = reader(), reader()
    always.set_adapter(adapter, 1)
    always.read(DOCUMENT)
    later.read(DOCUMENT[:100])
    later.set_adapter(adapter, 1)
    assert later.read(DOCUMENT[100:]) == 0


def test_control_vectors_count(reader):
    pair = reader("gemma2")
    pair.read(DOCUMENT)
    for value, reused in (0.5, 0), (0.501, 0), (0.5, HIT):
        pair.clear(False)
        pair.set_control_vector(value)
        assert pair.read(DOCUMENT) == reused
    assert not pair.news


EDITS = {
    "a hole": lambda pair: pair.remove(0, 40, 50),
    "a lost start": lambda pair: pair.remove(0, 0, 10),
    "a shift": lambda pair: (pair.move(0, 50, -1, 7), pair.move(0, 100, -1, -7)),
    "grouped positions": lambda pair: pair.divide(0, 0, 100, 2),
}


@pytest.mark.parametrize("name", ["llama", "mpt", "deepseek2"])
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edited_text_is_no_prefix(reader, name, edit):
    def read_edited():
        pair = reader(name)
        pair.read(DOCUMENT[:150])
        edit(pair)
        reused = pair.read(DOCUMENT[150:])
        pair.probe()
        return reused

    read_edited()
    assert reader(name).read(DOCUMENT) == 150 - CHECKED
    read_edited()


def test_a_restored_state_of_another_text_takes_no_names_from_its_cells(reader, unified):
    other = reader(STORE="", n_seq_max=2, kv_unified=unified)
    other.read(prompt(150, seed=5))
    reader().read(DOCUMENT)
    pair = reader(n_seq_max=2, kv_unified=unified)
    pair.read(DOCUMENT[:150])
    pair.restore_each(other.save(0), 0)
    assert pair.read(DOCUMENT[150:]) == 0


def test_a_copied_stream_takes_no_names_from_its_cells(reader):
    reader().read(DOCUMENT)
    pair = reader(n_seq_max=2, kv_unified=False)
    pair.read(DOCUMENT[:150], 0)
    pair.read(prompt(150, seed=5), 1)
    pair.remove(0)
    pair.copy(1, 0)
    assert pair.read(DOCUMENT[150:], 0) == 0


def test_a_batch_that_is_aborted_leaves_nothing_wrong(reader):
    pair = reader()
    pair.read(DOCUMENT[:100])
    for checks in 3, 12, 24:
        replies = pair.decode_or_abort([(token, [0]) for token in DOCUMENT[100:190]], checks)
        assert [status for status, _ in replies] == [2, 2]
    assert reader().read(DOCUMENT) == 100 - CHECKED
    pair.read(DOCUMENT[100:])
    pair.probe()


def test_a_graph_that_a_callback_watches_is_computed(reader):
    reader().read(DOCUMENT)
    watched = reader(watch="nodes")
    assert watched.read(DOCUMENT) == 0
    [line] = watched.news
    assert line.endswith("because the program watches the graph through a callback")


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("llama", "blk.0.attn_output.weight"),
        ("lfm2", "blk.0.shortconv.in_proj.weight"),
        ("mamba", "blk.0.ssm_in.weight"),
    ],
)
def test_the_check_catches_a_change_that_the_identity_cannot_see(
    reader, model, tmp_path, name, tensor
):
    """The weights change through a shared mapping, whose file's times then stay as they are."""
    path = Path(shutil.copy(model(name), tmp_path))
    [weights] = [each.data for each in gguf.GGUFReader(path, "r+").tensors if each.name == tensor]
    weights *= 1
    time.sleep(2.1)
    reader(path).read(DOCUMENT)
    before = path.stat().st_ctime_ns
    weights *= -1
    if path.stat().st_ctime_ns != before:
        pytest.skip("the system has written the file back meanwhile")
    changed = reader(path)
    assert changed.read(DOCUMENT) == 0
    assert len(changed.news) == 1
    assert "differs from what this model computes" in changed.news[0]
    assert reader(path).read(DOCUMENT) == 0
    again = reader(path)
    assert again.read(DOCUMENT) > len(DOCUMENT) / 2
    assert not again.news
