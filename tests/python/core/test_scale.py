import numpy as np
import pytest

from reference import make_cache, qkv


def test_a_million_tokens_take_ten_times_the_bytes_of_a_tenth_and_all_are_seen():
    cache = make_cache(format="int4")
    seq = cache.sequence()
    q, k, v = qkv(10_000)
    needle = 100 * q[:1] / np.linalg.norm(q[0])
    sizes = []
    for chunk in range(100):
        seq.append(0, k, v)
        if chunk == 70:
            seq.append(0, needle, np.full((1, 1, 64), 3, np.float32))
        sizes.append(cache.stats().bytes)
    assert seq.length() == 1_000_001
    assert sizes[99] <= 10 * sizes[9]
    assert seq.attend(0, q[:1]).mean() == pytest.approx(3, rel=0.05)


def test_ten_thousand_sequences_take_equal_bytes_and_stay_apart():
    cache = make_cache(policy="keydiff")
    count = 10_000
    seqs = [cache.sequence() for _ in range(count)]
    zeros = np.zeros((count, 1, 64), np.float32)
    marks = zeros + np.arange(count, dtype=np.float32)[:, None, None] % 2048
    cache.attend(0, seqs[:1000], zeros[:1000], zeros[:1000], marks[:1000], [1] * 1000)
    tenth = cache.stats().bytes
    assert np.array_equal(cache.attend(0, seqs, zeros, zeros, marks, [1] * count), marks)
    assert cache.stats().bytes == 10 * tenth
    del seqs
    assert cache.stats().reserved_bytes == 0
