"""What compression costs SmolLM2-360M-Instruct, which shows losses that the 135M model hides."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tightkv._core import DEFAULT_POLICY
from tightkv._measure.quality.kl import KlMethod, kl_windows, measure_kl
from tightkv._measure.quality.recall import RecallMethod, make_haystacks, measure_recall
from tightkv._measure.quality.setting import Setting, full_cache

NAME = "HuggingFaceTB/SmolLM2-360M-Instruct"
TEXT = (Path(__file__).parents[3] / "LICENSE").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(NAME)


def test_int4_barely_moves_the_predictions(model, tokenizer):
    windows = kl_windows(model, tokenizer, TEXT, KlMethod(windows=1, tokens=768))
    (result,) = measure_kl(model, tokenizer, windows, [Setting("int4", options={"recent": 0})], 64)
    assert 0 < result.mean < 0.0015


def test_a_quarter_of_the_tokens_gives_the_same_answers(model, tokenizer):
    haystacks = make_haystacks(model, tokenizer, TEXT, RecallMethod(1, tokens=1200, facts=8))
    settings = [full_cache(model), Setting("int4", DEFAULT_POLICY, 0.25, {"recent": 32})]
    full, thinned = measure_recall(model, tokenizer, haystacks, settings, free_answers=0)
    assert thinned.facts.right >= full.facts.right - 1 >= 6
    assert thinned.answers_kl < 0.06
    assert 4 * thinned.bytes < thinned.float16_bytes
