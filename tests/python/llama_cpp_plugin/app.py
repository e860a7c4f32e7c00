"""Runs tests/hosts/app/app.c."""

import re
import subprocess
from pathlib import Path

import numpy as np

from llama_cpp_plugin.stored import CHECKED, reused_in
from llama_cpp_plugin.twins import EXACT, assert_only_serves, divergence
from llama_process import PATIENCE, clean_environment

SOURCE = Path(__file__).parents[2] / "hosts/app/app.c"
TOKENS = 400


def run_app(command, model, **settings):
    """Returns the logits, and the plugin's lines."""
    words = [*command, model, *(word for pair in settings.items() for word in pair)]
    result = subprocess.run(
        words, env=clean_environment(), capture_output=True, text=True, timeout=PATIENCE
    )
    assert result.returncode == 0, result.stderr[-3000:]
    return np.array(result.stdout.split(), float), re.findall(r"tightkv: .*", result.stderr)


def assert_exact_and_reused_the_second_time(expected, run):
    """`run` starts the app with a new store, and the format `exact`."""
    # The last token is computed for its logits.
    for reused in 0, TOKENS - CHECKED - 1:
        found, lines = run()
        assert_only_serves(lines[:1])
        assert divergence(expected, found) < EXACT
        assert reused_in(lines) == reused
