"""Whatever happens to a writer, the path holds the old snapshot or the new one."""

import errno
import os
import random
import resource
import signal
import stat
import time

import pytest

from reference import make_cache, qkv


def filled(cache, tokens):
    seq = cache.sequence()
    seq.append(0, *qkv(tokens, seed=tokens)[1:])
    return seq


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_writer_killed_at_200_random_moments_leaves_a_whole_file(tmp_path):
    cache, path = make_cache(format="exact"), tmp_path / "a"
    versions = [filled(cache, 2000), filled(cache, 3000)]
    start = time.perf_counter()
    for seq in versions:
        seq.save(path)
    cycle = min(time.perf_counter() - start, 0.02)
    moments, found = random.Random(0), set()
    for _ in range(200):
        ready, started = os.pipe()
        if (writer := os.fork()) == 0:
            try:
                os.write(started, b".")
                while True:
                    for seq in versions:
                        seq.save(path)
            finally:
                os._exit(1)
        os.read(ready, 1)
        time.sleep(moments.uniform(0, 2 * cycle))
        os.kill(writer, signal.SIGKILL)
        assert os.WIFSIGNALED(os.waitpid(writer, 0)[1])
        os.close(ready)
        os.close(started)
        found.add(cache.load(path).to_bytes())
    assert found <= {seq.to_bytes() for seq in versions}


def test_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path):
    cache, path = make_cache(), tmp_path / "a"
    old, new = filled(cache, 10), filled(cache, 3000)
    old.save(path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            new.save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], old.to_bytes())


def test_the_file_is_private_and_a_link_to_it_stays_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "target").write_text("old")
    (tmp_path / "link").symlink_to("target")
    seq = filled(make_cache(), 10)
    seq.save("link")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "target").read_bytes() == seq.to_bytes()
    assert stat.S_IMODE((tmp_path / "target").stat().st_mode) == 0o600


def test_a_path_that_cannot_be_a_file_is_refused(tmp_path):
    seq = make_cache().sequence()
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="pipe"):
        seq.save(tmp_path / "pipe")
    with pytest.raises(FileNotFoundError):
        seq.save(tmp_path / "no" / "such")
    with pytest.raises(IsADirectoryError):
        seq.save(tmp_path)
    with pytest.raises(ValueError, match="null"):
        seq.save(f"{tmp_path}/a\0b")
    seq.close()
    with pytest.raises(ValueError, match="closed"):
        seq.save(tmp_path / "a")
    assert [path.is_fifo() for path in tmp_path.iterdir()] == [True]
