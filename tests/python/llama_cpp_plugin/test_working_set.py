"""A working set in llama.cpp. A batch reads everything, and so shows that no token was lost."""

import numpy as np
import pytest

from llama_cpp_plugin.stored import CHECKED, prompt
from llama_cpp_plugin.twins import EXACT, divergence
from page_files import DAMAGE, page_files
from systems import linux_only

LONG = 5200
DOCUMENT = prompt(LONG)
OPTIONS = {"n_ctx": 6144, "n_batch": 6144, "n_ubatch": 512, "WORKING_SET": 0.1}


def decode(pair, tokens, seqs=(0,)):
    """Returns the KL of each step. Their rows differ from stock's, so they are taken back."""
    ends = {seq: pair.stock.end(seq) for seq in seqs}
    steps = [pair.logits([(token, [seq]) for seq in seqs]) for token in tokens]
    for seq, end in ends.items():
        pair.remove(seq, end)
    return np.array([divergence(*step).min() for step in steps])


@pytest.fixture
def long_reader(reader):
    def having_read(**options):
        pair = reader("diffuse", **OPTIONS | options)
        pair.reused = pair.read(DOCUMENT)
        return pair

    return having_read


@pytest.mark.parametrize("store_too", [False, True])
def test_only_decoding_differs_from_stock(long_reader, store_too):
    pair = long_reader(**{} if store_too else {"STORE": ""})
    assert pair.ours.lines[0].endswith("of 0.1 and the rest on disk" if store_too else "of 0.1")
    assert decode(pair, prompt(20, seed=1)).max() > 10 * EXACT
    pair.probe()


def test_a_short_context_is_stocks(reader):
    pair = reader("diffuse", **OPTIONS)
    pair.read(DOCUMENT[:4000])
    pair.generate(prompt(20, seed=1))


def test_edits_saves_and_copies_lose_no_token(long_reader, unified):
    pair = long_reader(n_seq_max=2, n_ctx=12288, kv_unified=unified)
    pair.copy(0, 1)
    assert decode(pair, prompt(20, seed=1), (0, 1)).max() > 10 * EXACT
    pair.remove(1, 3000)
    pair.probe(1)
    pair.remove(1)
    pair.remove(0, 100, 400)
    pair.move(0, 400, -1, -300)
    decode(pair, prompt(20, seed=2))
    pair.probe()
    states = pair.save(0)
    pair.clear(True)
    pair.restore_each(states, 1)
    assert decode(pair, prompt(40, seed=3), (1,)).max() > 10 * EXACT
    pair.probe(1)
    assert not pair.news


def test_a_store_serves_hosts_with_and_without_one(long_reader):
    long_reader()
    for share in "", 0.1:
        pair = long_reader(WORKING_SET=share)
        assert pair.reused >= LONG - 1 - CHECKED
        pair.probe()


@pytest.mark.parametrize("fault", DAMAGE)
@linux_only
def test_a_damaged_file_fails_the_batch_and_the_host_goes_on(long_reader, store, fault):
    pair = long_reader()
    DAMAGE[fault](*page_files(store, pair.ours.worker.child.pid))
    assert pair.ours.decode([(token, [0]) for token in prompt(5, seed=1)])[0] != 0
    assert any(f"outside the working set is {fault}" in line for line in pair.news), pair.news
    pair.ours.save(0)
    pair.clear(True)
    pair.read(DOCUMENT)
    pair.probe()
