"""Describe a snapshot, and verify every byte of it."""

import argparse
import itertools
from pathlib import Path
from typing import Any

import tightkv
from tightkv._core import DEFAULT_POLICY, POLICY_OF_KEYS
from tightkv._snapshot_settings import saved_keywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="what save() wrote")


def run(arguments: argparse.Namespace) -> None:
    settings = saved_keywords(arguments.file)
    cache = tightkv.Cache(**settings)
    sequence = cache.load(arguments.file)
    layers = range(settings["layers"])
    heads = settings["kv_heads"]
    heads = heads if isinstance(heads, list) else [heads for _ in layers]
    visible = [len(sequence.read(i, head)[0]) for i in layers for head in range(heads[i])]
    facts = {name: _describe(value) for name, value in settings.items()} | {
        "tokens seen": _describe([sequence.length(layer) for layer in layers]),
        "tokens visible": f"{sum(visible) / len(visible):,.0f} a head, "
        f"from {min(visible):,} to {max(visible):,}",
        "memory": f"{cache.stats().bytes:,} bytes",
    }
    if settings["policy"] is None:
        scored = sequence._native.is_scored()
        facts["policy"] = f"none named, so {DEFAULT_POLICY if scored else POLICY_OF_KEYS}"
    print(f"{arguments.file} is a valid snapshot of {arguments.file.stat().st_size:,} bytes.")
    for name, fact in facts.items():
        print(f"  {name:<16}{fact}")


def _describe(value: Any) -> str:
    if isinstance(value, list):
        runs = [(text, len(list(run))) for text, run in itertools.groupby(map(_describe, value))]
        if len(runs) == 1:
            return runs[0][0]
        return ", ".join(text if count == 1 else f"{text} (x{count})" for text, count in runs)
    if isinstance(value, tightkv.Rope):
        return f"{len(value.inv_freq)} {'interleaved ' if value.interleaved else ''}frequencies"
    if isinstance(value, tightkv.Policy):
        given = {**value.parameters, "share": value.share, "summaries": value.summaries or None}
        return " ".join([value.name, *(f"{k}={v}" for k, v in given.items() if v is not None)])
    if isinstance(value, str):
        return ascii(value)[1:-1] or "none"  # A file's text must not drive the terminal.
    return f"{value:,}" if type(value) is int else str(value).lower()
