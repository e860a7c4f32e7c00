import pytest

from llama_cpp_plugin.twins import SERVING, layers


@pytest.mark.parametrize(("decoding", "batches"), [(1, 1), (2, 2), (8, 8), (1, 8), (3, 2)])
def test_any_number_of_threads_matches_stock(twins, decoding, batches):
    pair = twins(n_threads=decoding, n_threads_batch=batches, n_seq_max=2)
    pair.feed(400)
    pair.generate(3)
    pair.interleave({0: 5, 1: 90})
    pair.shift(0, 4, 100)
    pair.restore(pair.save(0), 0)
    pair.probe(0, 1)
    assert layers(SERVING, pair.ours.lines) == [0, 1]


def test_the_number_of_threads_may_change_between_batches(twins):
    pair = twins(threads=2)
    for decoding, batches in (2, 2), (8, 1), (1, 8), (1, 1):
        pair.set_threads(decoding, batches)
        pair.feed(90)
        pair.generate(2)
    assert layers(SERVING, pair.ours.lines) == [0, 1]
