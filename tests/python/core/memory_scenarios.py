"""Scenarios that need a process to themselves. Each prints its findings as JSON."""

import json
import os
import re
import resource
import signal
import sys
from pathlib import Path

import numpy as np

import tightkv


def status(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def long_context(format, layers):
    layers = int(layers)
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((512, h, 128)).astype(np.float16) for h in (32, 8, 8))
    out = np.ones_like(q)
    cache = tightkv.Cache(layers, kv_heads=8, head_dim=128, format=format, threads=2)
    seq = cache.sequence()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    start = status("VmRSS")
    for _ in range(32):
        for layer in range(layers):
            seq.attend(layer, q, k, v, out=out)
    sizes = {"bytes": cache.stats().bytes, "values": layers * 16384 * 8 * 2 * 128}
    for i in range(100):
        seq.attend(0, q[i : i + 1], k[i : i + 1], v[i : i + 1])
    sizes |= {"peak": status("VmHWM") - start, "resident": status("VmRSS") - start}
    seq.evict(0.25)
    return sizes | {
        "evicted_bytes": cache.stats().bytes,
        "evicted_resident": status("VmRSS") - start,
    }


def exhaustion():
    cache = tightkv.Cache(layers=1, kv_heads=8, head_dim=128, threads=2)
    seq = cache.sequence()
    tokens = np.broadcast_to(np.float16(1), (1_000_000, 8, 128))
    seq.append(0, tokens[:1000], tokens[:1000])
    result = {"before": [seq.length(), cache.stats().bytes]}
    resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + (64 << 20), resource.RLIM_INFINITY))
    try:
        seq.append(0, tokens, tokens)
    except MemoryError as error:
        result["error"] = str(error)
    return result | {"after": [seq.length(), cache.stats().bytes]}


def growing_prompt():
    cache = tightkv.Cache(layers=1, kv_heads=1, head_dim=64, threads=1)
    store, seq = tightkv.PrefixStore(cache), cache.sequence()
    tokens, ids = np.ones((64, 1, 64), np.float16), np.arange(32_000)
    start = status("VmRSS")
    for end in range(64, len(ids), 64):
        seq.append(0, tokens, tokens)
        store.put(ids[:end], seq)
    seq.close()
    return {"bytes": store.stats().bytes, "resident": status("VmRSS") - start}


def forked_worker():
    seq = tightkv.Cache(layers=1, kv_heads=8, head_dim=128, threads=2).sequence()
    tokens = np.ones((500, 8, 128), np.float16)
    seq.attend(0, tokens, tokens, tokens)
    if os.fork() == 0:
        signal.alarm(30)
        os._exit(0 if np.allclose(seq.attend(0, tokens, tokens, tokens), 1, atol=0.01) else 1)
    return {"exit_code": os.waitstatus_to_exitcode(os.wait()[1])}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
