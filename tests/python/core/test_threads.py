import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from reference import contents, make_cache, qkv


def test_forks_may_be_used_from_different_threads():
    cache = make_cache(format="int4")
    parent = cache.sequence()
    parent.attend(0, *qkv(500))
    start = threading.Barrier(4)

    def continue_fork(seed, wait=True):
        with parent.fork() as seq:
            if wait:
                start.wait()
            for step in range(150):
                seq.attend(0, *qkv(2, seed=1000 * seed + step))
            return contents(seq)

    before = cache.stats().bytes
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(continue_fork, range(4)))
    assert together == [continue_fork(seed, wait=False) for seed in range(4)]
    assert cache.stats().bytes == before


def test_two_threads_on_one_sequence_take_turns():
    seq = make_cache(format="exact").sequence()

    def write(mark):
        tokens = np.full((7, 1, 64), mark, np.float32)
        for _ in range(200):
            seq.attend(0, tokens, tokens, tokens)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, [1, 2]))
    _, keys, values = seq.read(0, 0)
    calls = np.hstack([keys, values]).reshape(400, -1)
    assert (calls == calls[:, :1]).all()
    assert np.bincount(calls[:, 0].astype(int)).tolist() == [0, 200, 200]


def test_closing_a_sequence_that_another_thread_uses_is_an_error_there():
    cache = make_cache()
    seq, inputs, working = cache.sequence(), qkv(64), threading.Event()

    def work():
        while True:
            seq.attend(0, *inputs)
            working.set()

    with ThreadPoolExecutor(1) as pool:
        worker = pool.submit(work)
        working.wait()
        seq.close()
    assert "closed" in str(worker.exception())
    assert cache.stats().bytes == 0
