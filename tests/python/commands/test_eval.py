"""`tightkv eval`, and the measurements behind it."""

import json
import random

import numpy as np
import pytest
import torch

from tightkv._cli import main
from tightkv._measure.quality.answering import chosen, predictions
from tightkv._measure.quality.facts import Fact, hide_facts, invent_facts
from tightkv._measure.quality.kl import KlMethod, kl_windows, measure_kl
from tightkv._measure.quality.recall import RecallMethod, make_haystacks, measure_recall
from tightkv._measure.quality.setting import Setting
from tightkv._measure.quality.thinning import held_positions
from tightkv.transformers import Context, TightCache
from tiny_models import byte_tokenizer, long_model, prose, tiny_model

SMALL = ["--kl-windows", 2, "--kl-tokens", 400, "--contexts", 2, "--recall-tokens", 600]
SMALL += ["--facts", 3, "--recent", 16]


@pytest.fixture
def model():
    return tiny_model()


@pytest.fixture
def tokenizer():
    return byte_tokenizer()


def test_the_command_writes_tables_json_and_both_plots(tightkv_command, document, tmp_path):
    caches = ["--format", "int4", "--policy", "echo:ahead=64", "kvzip", "--keep", 1, 0.25]
    status, output, _ = tightkv_command(
        "eval", document, *SMALL, *caches, "--free-answers", 1, "--output", tmp_path
    )
    assert status == 0
    assert (tmp_path / "quality.md").read_text() in output
    assert "| int4 recent=16 kvzip 25% " in output
    for plot in ("quality.png", "kept.png"):
        assert (tmp_path / plot).read_bytes().startswith(b"\x89PNG")

    record = json.loads((tmp_path / "quality.json").read_text())
    full, whole, echo, kvzip = record["recall"]
    assert full["bytes"] > whole["bytes"] > max(echo["bytes"], kvzip["bytes"])
    assert [echo[score]["total"] for score in ("facts", "quoted_tokens", "free_answers")] == [
        6,
        120,
        2,
    ]
    assert np.mean(echo["tokens_held"]) == pytest.approx(150 - 32, abs=2)  # Less the summaries.
    assert 0 < record["kl"][0]["mean"] < record["kl"][1]["mean"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--kl-windows", 40], "KL needs 16,000"),
        (["--kl-tokens", 3000], "the model's 2,048"),
        (["--recall-tokens", 1900], "a recall context needs 1,900"),
        (["--recall-tokens", 2048], "has room for"),
        (["--facts", 100], "leave no room"),
        (["--policy", "echo"], "add --keep"),
        (["--policy", "best", "--keep", 0.5], "best"),
        (["--policy", "echo:ahead", "--keep", 0.5], "as in 'echo:ahead=64'"),
        (["--policy", "missing.py:score", "--keep", 0.5], "cannot load the policy from missing.py"),
        (["--policy", "os.path:score", "--keep", 0.5], "has no function 'score'"),
        (["--policy", "kvzip", "--budget", 200], "budget"),
        (["--kl-scored", 400], "lower --kl-scored"),
        (["--measure", "ruler"], "lower --ruler-tokens"),
        (["--measure", "ruler", "--ruler-tokens", 100], "raise --ruler-tokens"),
        (["--measure", "kl", "questions"], "run them apart"),
        (["--working-set", 0.1], "4,096 tokens are read whole"),
    ],
)
def test_bad_input_gets_one_line(tightkv_command, document, tmp_path, arguments, message):
    folder = tmp_path / "results"
    status, _, errors = tightkv_command("eval", document, *SMALL, *arguments, "--output", folder)
    assert (status, errors.count("\n"), folder.exists()) == (1, 1, False)
    assert message in errors


def test_kl_windows_start_three_lengths_apart_or_as_far_as_the_text_allows(model, tokenizer):
    for text, starts in [(prose(60), [0, 300, 600]), (prose(60)[:400], [0, 150, 300])]:
        windows = kl_windows(model, tokenizer, text, KlMethod(windows=3, tokens=100))
        assert [tokenizer.decode(window) for window in windows] == [text[s:][:100] for s in starts]


@pytest.mark.parametrize("tokens_per_call", [1, 64])
def test_kl_is_the_divergence_over_the_second_half(model, tokenizer, tokens_per_call):
    (window,) = kl_windows(model, tokenizer, prose(20), KlMethod(windows=1, tokens=256))
    cache = TightCache(model, format="int4", recent=0)
    calls = window[None].split(tokens_per_call, dim=1)
    q = torch.cat([model(ids, past_key_values=cache).logits[0] for ids in calls]).log_softmax(-1)
    p = model(window[None]).logits[0].log_softmax(-1)
    expected = (p.exp() * (p - q)).sum(-1)[128:]

    settings = [Setting("int4", options={"recent": 0}), Setting("exact")]
    int4, exact = measure_kl(model, tokenizer, [window], settings, tokens_per_call)
    assert int4.mean == pytest.approx(expected.mean().item(), rel=0.01)
    assert int4.median == pytest.approx(expected.median().item(), rel=0.01)
    assert (int4.bytes, int4.float16_bytes) == (cache.stats().bytes, 256 * 2 * 2 * 16 * 2 * 2)
    assert exact.mean < 1e-8


@pytest.mark.parametrize("policy", ["far_echo", "keydiff", "snapkv", "kvzip"])
def test_each_fraction_keeps_what_a_context_does(model, tokenizer, policy):
    (haystack,) = make_haystacks(model, tokenizer, prose(60), RecallMethod(1, 800, 2))
    settings = [Setting("int4", policy, keep, {"recent": 16}) for keep in (0.25, 0.5)]
    for result in measure_recall(model, tokenizer, [haystack], settings, free_answers=0):
        options = {"format": "int4", "policy": policy, "keep": result.setting.keep, "recent": 16}
        context = Context(model, tokenizer, haystack.text, **options)
        for actual, expected in zip(result.held, held_positions(context.cache), strict=True):
            assert all(
                len(np.setxor1d(*heads)) <= 1 for heads in zip(actual, expected, strict=True)
            )
        assert result.bytes == pytest.approx(context.stats().bytes, rel=0.1)


def test_a_token_is_marked_right_exactly_when_greedy_decoding_gives_it(model, tokenizer):
    cache = TightCache(model, format="exact")
    model(torch.tensor([[1, 2, 3]]), past_key_values=cache)
    greedy = model.generate(torch.tensor([[1, 2, 3, 4, 5]]), max_new_tokens=4)[0, 5:].tolist()
    for tokens, last in [(greedy, True), ([*greedy[:3], greedy[3] ^ 1], False)]:
        assert chosen(predictions(model, cache, [4, 5], tokens), tokens) == [True] * 3 + [last]


def test_facts_are_hidden_whole_between_sentences():
    rng = random.Random(0)
    facts = invent_facts(10, rng)
    text = hide_facts(prose(30), facts, rng)
    assert len({fact.topic for fact in facts}) == 10
    for fact in facts:
        assert f". {fact.answer}. " in text
        text = text.replace(f"{fact.answer}. ", "")
    assert text == prose(30)


def test_a_text_without_sentences_takes_facts_between_words():
    fact = Fact("pass code", "123456", "1")
    assert hide_facts("one two", [fact], random.Random(0)) == "one The pass code is 123456. two"


def test_a_function_in_a_file_is_measured_under_a_budget(tightkv_command, document, tmp_path):
    (tmp_path / "mine.py").write_text("def newest(layer):\n    return layer.positions\n")
    caches = ["--format", "int4", "--budget", 100, "--kl-scored", 50, "--measure", "kl"]
    caches += ["--policy", f"{tmp_path}/mine.py:newest:summaries=0", "streaming:summaries=0"]
    assert tightkv_command("eval", document, *SMALL, *caches, "--output", tmp_path)[0] == 0
    mine, built_in = json.loads((tmp_path / "quality.json").read_text())["kl"]
    assert mine["mean"] == pytest.approx(built_in["mean"])
    assert mine["mean"] > 0.01


def test_skipping_can_be_compared_with_not_skipping(tightkv_command, document, tmp_path):
    options = "--measure", "kl", "--format", "int4", "--skip-values", "no", "yes"
    status, output, _ = tightkv_command("eval", document, *SMALL, *options, "--output", tmp_path)
    assert status == 0
    assert "skip_values=False" in output
    assert "skip_values=True" in output


def test_working_sets_get_answers_speeds_and_a_plot(tmp_path, capsys):
    long_model().save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "text").write_text(prose(300))
    options = tmp_path / "text", "--model", tmp_path, "--output", tmp_path, "--format", "exact"
    kl = "--measure", "kl", "recall", "--kl-windows", 1, "--kl-tokens", 4400, "--kl-scored", 64
    recall = "--contexts", 1, "--recall-tokens", 4400, "--facts", 2
    assert main(["eval", *map(str, options + kl + recall), "--working-set", "0.5", "0.05"]) == 0
    assert "| exact, reading 5% " in capsys.readouterr().out
    assert (tmp_path / "working_set.png").read_bytes().startswith(b"\x89PNG")
    record = json.loads((tmp_path / "quality.json").read_text())
    whole, half, twentieth = (row["mean"] for row in record["kl"])
    assert 10 * whole < half < twentieth
    assert all(row["tokens_per_second"] > 0 for row in record["recall"])
