"""The resident memory of windowed and latent layers, as a share of stock's float16 cache.

The models have those layers alone, and next to no weights. Each reads a text that fills its
context. What stock needs beside its cache is taken off both sides.
"""

import argparse
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from popular_models import MODELS, gemma

from tightkv._measure.llama.caches import F16, tight
from tightkv._measure.llama.process import default_threads, started
from tightkv._measure.llama.session import BATCH, Session

GEMMA = MODELS["Gemma-4-26B-A4B"]
# A model, its layers, their window, and a token's float16 bytes in one.
CASES = {
    "Gemma 4's windows": (replace(GEMMA, build=partial(gemma, period=99)), 25, 1024, 8192),
    "gpt-oss's windows": (
        replace(GEMMA, build=partial(gemma, window=128, dim=64, period=99)),
        12,
        128,
        2048,
    ),
    "GLM's latents": (MODELS["GLM-4.7-Flash"], 47, None, 1152),
}


def bytes_added(session: Session, tokens: int, full_windows: bool) -> int:
    session.open(BATCH)
    session.read_noise(1)
    session.swap_contexts()
    before = session.resident_bytes()
    session.open(tokens, full_windows=full_windows)
    for _ in range(tokens // BATCH - 1):
        session.read_noise(BATCH)
    session.generate(100)
    return session.resident_bytes() - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    arguments = parser.parse_args()
    kinds = [F16, tight("int8"), tight("int4")]
    for name, (model, layers, window, token_bytes) in CASES.items():
        for full in [False, True] if window else [False]:
            cells = arguments.tokens if full or not window else -(-(window + BATCH) // 256) * 256
            cache = layers * cells * token_bytes
            with tempfile.TemporaryDirectory() as folder:
                path = model.write(Path(folder, "model.gguf"), layers, thin=True)
                with started(path, kinds, default_threads()) as processes:
                    theirs, *ours = (p.call(bytes_added, arguments.tokens, full) for p in processes)
            shares = ", ".join(
                f"{kind.format} {1 + (size - theirs) / cache:.0%}"
                for kind, size in zip(kinds[1:], ours, strict=True)
            )
            print(f"{name}{', swa_full' * full}: {cache / 1e6:.0f} MB; {shares}", flush=True)


if __name__ == "__main__":
    main()
