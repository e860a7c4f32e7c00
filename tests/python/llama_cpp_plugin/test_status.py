import json
import os
from pathlib import Path

import pytest

from llama_process import Context, Worker
from systems import linux_only
from tightkv._cli import main
from tightkv._users import User, acting_as

pytestmark = linux_only

TOKEN_BYTES = 2 * 2 * 2 * 64 * 2  # Layers, sides, heads, channels, float16.


@pytest.fixture
def host():
    with Worker(plugin=True) as worker:
        yield worker


@pytest.fixture
def status(host, capsys):
    """What the command says of that process."""

    def read():
        assert main(["status", "--json"]) == 0
        return [one for one in json.loads(capsys.readouterr().out) if one["pid"] == host.child.pid]

    return read


def feed(context, count):
    context.logits([(5, [0])] * count)


def test_it_follows_a_host_until_that_is_killed(host, model, status, capsys):
    context = Context(host, model("llama"), FORMAT="int8", VALUE_FORMAT="int4")
    feed(context, 900)
    [found] = status()
    assert 0.4 < found.pop("bytes") / found["float16_bytes"] < 0.7
    assert found.pop("program").startswith("python")
    assert found == {
        "pid": host.child.pid,
        "format": "int8",
        "value_format": "int4",
        "layers": 2,
        "tokens": 900,
        "float16_bytes": 900 * TOKEN_BYTES,
        "reused_tokens": 0,
    }
    state = context.save(0)
    context.clear(True)
    assert [(one["tokens"], one["bytes"]) for one in status()] == [(0, 0)]
    context.restore(state, 0)
    assert main(["status"]) == 0
    [row] = [
        line.split()
        for line in capsys.readouterr().out.splitlines()
        if f"{host.child.pid} " in line
    ]
    assert row[2:5] + row[6:] == ["int8/int4", "2", "900", "0.9", "900"]
    host.stop()
    assert status() == []


def test_contexts_add_up_and_the_caches_of_one_do_not(host, model, status):
    first, second = Context(host, model("gemma2")), Context(host, model("gemma2"))
    feed(first, 50)
    feed(second, 30)
    assert [(one["layers"], one["tokens"]) for one in status()] == [(8, 80)]
    first.close()
    assert [(one["layers"], one["tokens"]) for one in status()] == [(4, 30)]


def test_a_cache_that_is_left_counts_for_nothing(host, model, status):
    feed(Context(host, model("mpt")), 50)
    assert [(one["format"], one["layers"], one["tokens"]) for one in status()] == [(None, 0, 0)]


def test_a_forked_child_is_no_host(host, model, capsys):
    feed(Context(host, model("llama")), 77)
    host.call("fork")
    assert main(["status", "--json"]) == 0
    hosts = json.loads(capsys.readouterr().out)
    assert [one["pid"] for one in hosts if one["tokens"] == 77] == [host.child.pid]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")
def test_another_user_sees_a_host_only_as_a_member_of_its_group(host, model, status):
    feed(Context(host, model("llama")), 5)
    with acting_as(User(54321, os.getgid())):
        assert [one["tokens"] for one in status()] == [5]
    with acting_as(User(54321, 54321)):
        assert status() == []


def test_a_killed_host_leaves_no_shared_segment(host, model):
    def makers():
        return [line.split()[4] for line in Path("/proc/sysvipc/shm").read_text().splitlines()]

    feed(Context(host, model("llama")), 5)
    assert str(host.child.pid) in makers()
    host.stop()
    assert str(host.child.pid) not in makers()
