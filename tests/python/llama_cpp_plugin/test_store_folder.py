"""The store's folder looks after itself, whatever happens to it."""

import os
import pickle
import resource
import shutil
import signal
import stat
import struct
import subprocess
import sys
import time

import numpy as np
import pytest

from llama_cpp_plugin.stored import (
    CHECKED,
    bytes_in,
    end,
    entries_in,
    prompt,
    reused_in,
    worker_with,
)
from llama_process import Context, clean_environment
from systems import linux_only
from tightkv._cli import main

DOCUMENT, QUESTION = prompt(600), prompt(20, seed=1)
HIT = len(DOCUMENT) - CHECKED
STEP_BYTES = 68_200  # Of the tiny model, in `exact`.
KILLS = int(os.environ.get("TIGHTKV_STORE_KILLS", 6))


@pytest.fixture
def stored(reader, store):
    """Has a process of its own read the texts, and exit."""

    def read(*texts, **options):
        with worker_with(store) as process:
            pair = reader(process=process, **options)
            reused = []
            for text in texts:
                pair.clear(False)
                reused.append(pair.read(text))
            end(process)
            return reused, process.plugin_lines()

    return read


def troubles(lines):
    return [line for line in lines if line.startswith("tightkv: the store")]


def test_only_its_owner_can_read_it_and_it_has_no_token_ids(stored, store):
    stored(DOCUMENT)
    assert stat.S_IMODE(store.stat().st_mode) == 0o700
    for path in entries_in(store):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        for kind in "iq":
            assert not any(
                struct.pack(f"4{kind}", *DOCUMENT[i : i + 4]) in path.read_bytes()
                for i in range(0, 590, 10)
            )


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP])
def test_a_request_to_end_loses_nothing_and_still_ends_the_host(reader, store, ending):
    if signal.getsignal(ending) == signal.SIG_IGN:
        pytest.skip("the host would inherit that the signal is ignored, as under nohup")
    with worker_with(store) as process:
        reader(process=process, FORMAT="int4", tolerance=1).read(DOCUMENT[:200])
        process.child.send_signal(ending)
        assert process.child.wait(30) == -ending
    assert reader(FORMAT="int4", tolerance=1).read(DOCUMENT) == 200 - CHECKED


def test_an_idle_host_has_written_everything(reader, store):
    with worker_with(store) as process:
        reader(process=process).read(DOCUMENT)
        deadline = time.monotonic() + 60
        while bytes_in(store) < 9.9 * STEP_BYTES:
            assert time.monotonic() < deadline
            time.sleep(0.05)
    assert reader().read(DOCUMENT + QUESTION) == HIT


def test_a_full_store_drops_old_texts_first_and_each_from_its_end(stored, store):
    old, new, bound = prompt(600, seed=2), prompt(600, seed=3), 24 * STEP_BYTES
    size = {"STORE_SIZE": bound}
    stored(DOCUMENT, **size)
    stored(old, **size)
    stored(DOCUMENT, **size)
    stored(new, **size)
    assert bytes_in(store) <= bound
    [kept, newest, dropped], _ = stored(DOCUMENT + QUESTION[:1], new + QUESTION[:1], old)
    assert kept == newest == HIT
    assert 0 < dropped < HIT / 2


def test_a_text_longer_than_the_store_keeps_its_start(stored, store):
    stored(DOCUMENT, STORE_SIZE=6 * STEP_BYTES)
    assert bytes_in(store) <= 6 * STEP_BYTES
    assert stored(DOCUMENT)[0][0] >= 3 * 64


def test_a_store_that_can_hold_nothing_says_so(stored):
    reused, lines = stored(DOCUMENT, DOCUMENT, STORE_SIZE="20KB")
    assert reused == [0, 0]
    [line] = troubles(lines)
    assert "raise --store-size" in line


def test_a_chat_keeps_only_its_last_tokens_exact(reader, store):
    with worker_with(store) as process:
        pair = reader(process=process, FORMAT="int4", tolerance=1, n_ctx=2048)
        chat = []
        for turn in range(30):
            pair.clear(False)
            pair.read(chat := chat + prompt(50, seed=turn))
        end(process)
    recent = [path for path in entries_in(store) if b'"kind":"1"' in path.read_bytes()[:1000]]
    assert len(recent) <= 4


DAMAGES = {
    "a flipped bit": lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:],
    "cut short": lambda data: data[: len(data) // 2],
    "empty": lambda data: b"",
    "foreign": lambda data: b"GGUF" + bytes(1000),
}


@pytest.mark.parametrize("damage", [*DAMAGES.values(), None], ids=[*DAMAGES, "swapped"])
def test_damaged_entries_are_misses_and_are_replaced(stored, store, damage):
    stored(DOCUMENT)
    paths = [path for path in entries_in(store) if path.stat().st_size > 5001]
    contents = [path.read_bytes() for path in paths]
    for path, own, other in zip(paths, contents, contents[1:] + contents[:1], strict=True):
        path.write_bytes(damage(own) if damage else other)
    reused, lines = stored(DOCUMENT, DOCUMENT + QUESTION)
    assert reused == [0, HIT]
    [line] = troubles(lines)
    assert "has a damaged entry" in line


def test_a_folder_that_is_deleted_in_use_starts_anew(reader, store):
    with worker_with(store) as process:
        pair = reader(process=process)
        pair.read(DOCUMENT)
        pair.clear(False)
        assert pair.read(DOCUMENT + QUESTION) == HIT
        time.sleep(1)
        shutil.rmtree(store)
        pair.clear(False)
        assert pair.read(DOCUMENT) == 0
        end(process)
        [line] = troubles(process.plugin_lines())
    assert "has been deleted" in line
    assert reader().read(DOCUMENT + QUESTION) == HIT


@linux_only
def test_a_disk_that_takes_no_more_gives_one_line_and_its_entries_still_hit(stored, reader, store):
    stored(DOCUMENT)
    with worker_with(store) as process:
        pair = reader(process=process, n_ctx=2048)
        resource.prlimit(process.child.pid, resource.RLIMIT_FSIZE, (60_000, 60_000))
        assert pair.read(DOCUMENT + prompt(600, seed=2)) == HIT
        pair.generate(QUESTION)
        end(process)
        [line] = troubles(process.plugin_lines())
    assert "File too large" in line
    assert sorted(path.name for path in store.iterdir() if path.suffix != ".tkv") == [
        ".tightkv-index"
    ]


def test_a_folder_that_is_opened_to_others_in_use_is_not_read(reader, store):
    with worker_with(store) as process:
        pair = reader(process=process)
        pair.read(DOCUMENT)
        store.chmod(0o777)
        pair.clear(False)
        assert pair.read(DOCUMENT) == 0
        end(process)
        [line] = troubles(process.plugin_lines())
    assert "other users can write to it" in line


def test_hosts_that_are_killed_as_they_write_leave_no_wrong_entry_and_keep_the_bound(
    reader, model, store
):
    """Four at a time share the folder. TIGHTKV_STORE_KILLS asks for more."""
    rng, bound = np.random.default_rng(0), 40 * STEP_BYTES
    options = {"FORMAT": "exact", "STORE": store, "STORE_SIZE": bound}
    hits = 0

    def start():
        process = worker_with(store)
        return process, Context(process, model("llama"), **options)

    hosts = [start() for _ in range(min(4, KILLS // 3))]
    try:
        for _ in range(KILLS):
            texts = [DOCUMENT[: rng.integers(600)] + prompt(400, rng.integers(20)) for _ in hosts]
            for (process, context), text in zip(hosts, texts, strict=True):
                context.clear(False)
                call = "on_context", (context.index, "decode", [(token, [0]) for token in text], [])
                pickle.dump(call, process.child.stdin)
                process.child.stdin.flush()
            time.sleep(rng.uniform(0.005, 0.08))
            hosts.pop(0)[0].stop()
            for process, _ in hosts:
                assert pickle.load(process.child.stdout)[0] == 0
            hosts.append(start())
            pair = reader(STORE_SIZE=bound, n_ctx=2048)
            hits += pair.read(texts[0]) > 0
            pair.probe()
            assert not pair.news
            pair.close()
    finally:
        for process, _ in hosts:
            process.stop()
    assert hits
    # Each of those that write at one moment may have seen the same room.
    assert bytes_in(store) <= bound + 5 * STEP_BYTES


def test_a_copy_joins_the_prompts_of_two_stores_that_start_alike(
    stored, reader, store, tmp_path, capsys
):
    theirs, other = tmp_path / "theirs", DOCUMENT[:10] + prompt(400, seed=2)
    stored(DOCUMENT)
    with worker_with(theirs) as process:
        reader(process=process, STORE=theirs).read(other)
        end(process)
    assert main(["store", "copy", str(theirs), str(store)]) == 0
    assert stored(DOCUMENT + QUESTION, other + QUESTION)[0] == [HIT, len(other) - CHECKED]
    capsys.readouterr()
    assert main(["store", "list", str(store)]) == 0
    assert "llama.gguf, exact" in capsys.readouterr().out


HOST = """
import fcntl, os, sys, llama_cpp, tightkv.llama_cpp
model, store, other = sys.argv[1:]
tightkv.llama_cpp.enable()
with open(other, "w+b", 0) as database:
    database.write(b"SQLite format 3")
    fcntl.lockf(database, fcntl.LOCK_EX)
    tightkv.llama_cpp.enable(store=store, store_size="1GB")
    llama_cpp.Llama(model, n_ctx=2048, n_threads=1, verbose=False)("abcdefg" * 200, max_tokens=2)
    if os.fork() == 0:
        fcntl.lockf(database, fcntl.LOCK_EX | fcntl.LOCK_NB)
        print("The lock was lost.", flush=True)
        os._exit(0)
    os.wait()
"""


def test_llama_cpp_python_reuses_prompts_with_its_defaults_and_keeps_its_locks(
    model, store, tmp_path
):
    command = [sys.executable, "-c", HOST, model("llama"), store, tmp_path / "database"]
    runs = [
        subprocess.run(command, env=clean_environment(), capture_output=True, text=True, check=True)
        for _ in range(2)
    ]
    assert [run.stdout for run in runs] == ["", ""]
    first, second = (reused_in(run.stderr.splitlines()) for run in runs)
    assert (first, second > 1390) == (0, True)
