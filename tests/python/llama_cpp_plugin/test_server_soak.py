"""The short soak. `.ci/soak` sets the variables for a long one."""

import os
from pathlib import Path

import numpy as np
import pytest

from llama_cpp_plugin.server import Server, needs_server, text
from llama_cpp_plugin.soak import Soak
from llama_cpp_plugin.twins import EXACT
from systems import linux_only
from tiny_gguf import words

pytestmark = [needs_server, linux_only]

REQUESTS = int(os.environ.get("TIGHTKV_SOAK_REQUESTS", 180))
RESTARTS = int(os.environ.get("TIGHTKV_SOAK_RESTARTS", 5))
MODEL, TEXT = os.environ.get("TIGHTKV_SOAK_MODEL"), os.environ.get("TIGHTKV_SOAK_TEXT")
MOST_KL = {"int8": 0.002, "int4": 0.02}
# A model, and the flags that it is served with.
KINDS = {
    "latent": "deepseek2",
    "window": "gemma4-two-sizes",
    "full_window": "gpt-oss --swa-full",
    "q8_0": "llama -ctk q8_0 -ctv q8_0",
    "unfused": "llama -fa off",
}


def show(periods):
    print("\nLife  Format        KL  Resident MB  Stock's  Time over stock's")
    for format in MOST_KL:
        for number, period in enumerate(periods, 1):
            ours, stock = (np.mean(period["resident", each]) / 1e6 for each in (format, None))
            time = sum(period["seconds", format]) / sum(period["seconds", None])
            kl = np.mean(period["kl", format])
            print(f"{number:>4}  {format:<6}{kl:>10.6f}{ours:>13.0f}{stock:>9.0f}{time:>19.2f}")


@pytest.mark.parametrize("has_store", [False, True])
def test_answers_and_memory_stay_level_through_saves_and_restarts(model, tmp_path, has_store):
    source = Path(TEXT).read_text()[:500_000] if TEXT else text(np.random.default_rng(0), 20_000)
    soak = Soak(
        MODEL or model("llama"),
        source,
        MOST_KL,
        tmp_path,
        tmp_path / "store" if has_store else None,
    )
    soak.run(REQUESTS, RESTARTS)
    show(soak.periods)
    third = len(soak.periods) // 3
    for format, most in MOST_KL.items():
        losses = [np.median(period["kl", format]) for period in soak.periods]
        assert max(losses) < most
        assert np.mean(losses[-third:]) < 1.5 * np.mean(losses[1 : 1 + third])
        saved = [np.subtract(p["resident", None], p["resident", format]) for p in soak.periods]
        assert min(map(min, saved)) > 0
        assert np.mean(saved[-1]) > np.mean(saved[1]) - 0.1 * np.mean(
            soak.periods[1]["resident", None]
        )


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_cache_gives_stocks_answers_in_exact(model, tmp_path, kind):
    name, *flags = KINDS[kind].split()
    source = text(np.random.default_rng(0), 20_000)
    soak = Soak(model(name), source, ["exact"], tmp_path, flags=flags, windowed="window" in kind)
    soak.run(REQUESTS // 3, RESTARTS // 3)
    losses = np.concatenate([period["kl", "exact"] for period in soak.periods])
    print(f"\n{kind}: {len(losses)} answers, KL {losses.mean():.1e}, at most {losses.max():.1e}")
    assert losses.mean() < (1e-3 if kind == "q8_0" else EXACT)  # Stock rounds to q8_0.
    assert losses.max() < (1e-2 if kind == "q8_0" else 10 * EXACT)


def test_unrelated_prompts_take_less_than_stock_and_no_more_once_the_prompt_cache_is_full(
    model, monkeypatch
):
    # Otherwise the server's own states leave holes in its heap now and then, with or without us.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(1 << 20))
    path, count = MODEL or model("wide"), min(REQUESTS // 10, 100)
    options = "--ctx-size", 4096, "--cache-ram", 24
    sizes = {}
    for format in None, *MOST_KL:
        rng = np.random.default_rng(0)
        with Server(path, options, format) as server:
            server.wait_until(server.healthy)
            sizes[format] = []
            for _ in range(count):
                server.call("/completion", {"prompt": words(rng, 500), "n_predict": 2})
                sizes[format].append(server.resident_bytes())
    for format in MOST_KL:
        assert np.less(sizes[format], sizes[None]).all()
        assert max(sizes[format][-4:]) < max(sizes[format][: 2 * count // 3]) + (4 << 20)
