"""The other tests prove something only if the tiny models notice a small mistake in the cache."""

import numpy as np
import pytest

from llama_cpp_plugin.twins import EXACT, divergence
from tiny_gguf import words

LENGTH = 300


def after(context, prompt, change=lambda: None):
    """The logits of 24 more tokens, with `change` made to the cache before them."""
    context.clear(True)
    context.logits([(token, [0]) for token in prompt])
    change()
    return context.logits([(token, [0]) for token in words(np.random.default_rng(3), 24)])


@pytest.fixture
def prompt():
    return words(np.random.default_rng(2), LENGTH)


@pytest.mark.parametrize(
    "name", ["llama", "granite", "qwen3", "gemma2", "gpt-oss", "lfm2", "gemma4"]
)
def test_one_wrong_token_shows(context, prompt, name):
    stock = context(name, plugin=False)
    expected = after(stock, prompt)
    for position in 0, 64, 150:
        wrong = [*prompt[:position], prompt[position] % 90 + 4, *prompt[position + 1 :]]
        assert divergence(expected, after(stock, wrong)).max() > 10 * EXACT


@pytest.mark.parametrize("position", [0, 63, 64, 150, LENGTH - 2])
def test_one_missing_token_shows(context, prompt, position):
    stock = context(plugin=False)
    actual = after(stock, prompt, lambda: stock.remove(0, position, position + 1))
    assert divergence(after(stock, prompt), actual).max() > 10 * EXACT


@pytest.mark.parametrize("name", ["llama", "llama3", "granite", "qwen3", "phi3"])
def test_a_shift_by_one_position_shows(context, prompt, name):
    stock = context(name, plugin=False)
    actual = after(stock, prompt, lambda: stock.move(0, 100, -1, 1))
    assert divergence(after(stock, prompt), actual).max() > 100 * EXACT
