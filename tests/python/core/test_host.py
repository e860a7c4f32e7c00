"""The library never ends or hangs the program that it is part of."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch

import tightkv
from reference import make_cache, qkv
from systems import linux_only


def run(*parts):
    code = "\n".join(map(textwrap.dedent, parts))
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=90
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


_SCENE = """
    import time, numpy as np, tightkv
    x = np.ones((300, 4, 64), np.float32)
    cache = tightkv.Cache(1, 4, 64, identity="a")
    seq = cache.sequence()
    seq.append(0, x, x)
"""

_EXIT_BESIDE = """
    import threading
    def loop():
        while True:
            work()
    for _ in range(2):
        threading.Thread(target=loop, daemon=True).start()
    time.sleep(0.1)
    class Slow:  # It keeps the interpreter exiting while the threads come back for its lock.
        def __del__(self, sleep=time.sleep):
            sleep(0.2)
    import sys
    sys.slow = Slow()
"""

WORK = {
    "attend": "work = lambda: seq.fork().attend(0, x, x, x)",
    "snapshot": "work = lambda: cache.from_bytes(seq.to_bytes())",
    "operation": "from tightkv import ops; work = lambda: ops.quantize_int8(x)",
    "warning": """
        import warnings
        warnings.simplefilter("always")
        warnings.showwarning = lambda *_, **__: time.sleep(0.001)
        store = tightkv.PrefixStore(cache, max_bytes=1)
        work = lambda: store.put(range(300), seq)
    """,
    "policy": """
        def policy(tokens):
            time.sleep(0.001)
            return [np.zeros(len(head), np.float32) for head in tokens.keys]
        seq = tightkv.Cache(1, 4, 64, policy=policy).sequence()
        seq.append(0, x, x)
        work = lambda: seq.fork().evict(0.5)
        work()
    """,
}


@pytest.mark.parametrize("work", WORK)
def test_a_program_may_exit_while_a_daemon_thread_is_inside(work):
    run(_SCENE, WORK[work], _EXIT_BESIDE)


@linux_only
@pytest.mark.parametrize("limit", ["2 << 30", "size + (100 << 20)"])
def test_more_threads_than_fit_become_fewer(limit):
    code = f"""
        import re, resource
        size = 1024 * int(re.search(r"VmSize:\\s+(\\d+)", open("/proc/self/status").read())[1])
        resource.setrlimit(resource.RLIMIT_AS, (max({limit}, size + (100 << 20)),) * 2)
        print(tightkv.Cache(1, 4, 64, threads=1024).sequence().attend(0, x, x, x).mean().round(2))
    """
    assert run(_SCENE, code) == "1.0"


@linux_only
def test_a_forked_child_may_import_it_after_its_parent_has_used_torchs_threads():
    code = """
        import os, signal, numpy as np, torch
        torch.set_num_threads(2)
        torch.ones(1 << 22).exp()
        if os.fork() == 0:
            signal.alarm(30)
            import tightkv
            x = np.ones((500, 8, 128), np.float32)
            tightkv.Cache(1, 8, 128, threads=2).sequence().attend(0, x, x, x)
            os._exit(0)
        print(os.wait()[1])
    """
    assert run(code) == "0"


def test_an_identity_that_could_not_be_saved_is_refused_at_once():
    with pytest.raises(ValueError, match="identity has 5242880 bytes"):
        tightkv.Cache(1, 1, 8, identity="x" * (5 << 20))
    longest = tightkv.Cache(1, 1, 8, identity="x" * 4_000_000)
    assert longest.from_bytes(longest.sequence().to_bytes()).length() == 0


def test_sink_logits_inside_out_are_refused():
    q, k, v = qkv(3)
    seq, out = make_cache().sequence(), np.zeros(q.shape, np.float32)
    with pytest.raises(ValueError, match="sink_logits lies in the memory of out"):
        seq.attend(0, q, k, v, sink_logits=out[1, 0, : q.shape[1]], out=out)
    assert (seq.length(), out.any()) == (0, False)


def test_autograd_learns_of_a_write_to_a_tensor():
    q, k, v = map(torch.tensor, qkv(3))
    seq, out, weight = make_cache().sequence(), torch.ones(q.shape), torch.ones(1).requires_grad_()
    loss = (weight * out).sum()
    seq.attend(0, q, k, v, out=out)
    assert (q._version, k._version) == (0, 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert seq.attend(0, q, k, v, out=torch.empty(q.shape)).isfinite().all()
