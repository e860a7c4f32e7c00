"""Checks an installed package, with nothing but its own requirements. Run it outside a checkout."""

import importlib.metadata
import sys
import tempfile
from importlib import resources
from pathlib import Path

import numpy as np

import tightkv

assert tightkv.__version__ == importlib.metadata.version("tightkv")
assert resources.files("tightkv._redis").joinpath("index.lua").is_file()
if sys.platform in ("linux", "darwin"):
    assert Path(tightkv.__file__).with_name("libggml-tightkv.so").is_file()

cache = tightkv.Cache(layers=1, kv_heads=8, head_dim=64, format="int4", identity="test", threads=2)
seq, tokens = cache.sequence(), np.ones((600, 8, 64), np.float32)
assert np.allclose(seq.attend(0, tokens, tokens, tokens), 1, atol=0.01)
with tempfile.TemporaryDirectory() as folder:
    assert tightkv.PrefixStore(cache, folder).put(range(600), seq) == 580
print(f"tightkv {tightkv.__version__} works on Python {sys.version.split()[0]}")
