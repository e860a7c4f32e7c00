"""Another back end cuts a graph into pieces, and so does a program that watches it."""

import numpy as np
import pytest

from llama_cpp_plugin.twins import LEAVING, SERVING, layers


@pytest.mark.parametrize("name", ["llama", "gemma4"])
def test_a_graph_that_comes_node_by_node_is_served_from_its_second_batch(twins, name, unified):
    pair = twins(name, n_seq_max=2, kv_unified=unified, watch="nodes", may_leave=True)
    pair.feed(90)
    pair.may_leave = False
    pair.interleave({0: 60, 1: 30})
    pair.shift(0, 4, 20)
    pair.probe(0, 1)
    pair.restore(pair.save(0), 1)
    pair.probe(0, 1)


def test_a_device_that_copies_the_cache_gets_every_row_and_in_the_end_the_cache(twins):
    pair = twins(watch="reading", may_leave=True)
    for count in 90, 60, 30, 1, 1:
        pair.feed(count)
        expected, found = pair.views_read()
        assert len(found) == 4
        for stock, ours in zip(expected, found, strict=True):
            np.testing.assert_allclose(ours, stock, atol=0.02)
    serving, leaving = pair.ours.lines
    assert layers(SERVING, [serving]) == layers(LEAVING, [leaving]) == [0, 1]
    assert "does not run on the CPU" in leaving
