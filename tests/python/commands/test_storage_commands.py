"""`tightkv inspect`, `tightkv size`, and the store behind `tightkv ask`."""

import re
import subprocess
import sys

import pytest
import torch

import tightkv
import tiny_gguf
from reference import FORMATS, inv_freq, make_cache, qkv
from shrunken_models import shrunken_model
from tightkv._cli import main
from tightkv.transformers import TightCache
from tiny_models import random_ids, tiny_model

ASK = ["When?", "--max-new-tokens", 8]


@pytest.mark.parametrize("keep", [[], ["--keep", 0.25]], ids=["whole", "evicted"])
def test_a_second_ask_does_not_read_the_document_again(tightkv_command, document, keep):
    first = tightkv_command("ask", document, *ASK, *keep)
    lengths = []

    def count(module, args):
        if isinstance(module, torch.nn.Embedding):
            lengths.append(args[0].shape[1])

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        assert tightkv_command("ask", document, *ASK, *keep)[:2] == first[:2]
    assert sum(lengths) < 100  # The question, the answer, and less than a page.


def test_ask_works_without_a_store_or_with_a_broken_one(tightkv_command, document, cache_home):
    status, answer, _ = tightkv_command("ask", document, *ASK, "--no-store")
    assert (status, cache_home.exists()) == (0, False)
    cache_home.touch()
    status, output, errors = tightkv_command("ask", document, *ASK)
    assert (status, output) == (0, answer)
    assert errors.startswith("Warning: prefix store:")


def test_inspect_describes_and_verifies(tmp_path, capsys):
    rope, policy = tightkv.Rope(inv_freq(64)), tightkv.Policy("snapkv", window=8)
    options = {"format": "int3", "window": [None, None, 50], "identity": "a\x1b[0m"}
    seq = make_cache(layers=3, rope=rope, policy=policy, **options).sequence()
    for layer in range(3):
        seq.attend(layer, *qkv(1000))
    seq.evict(0.5)
    path = tmp_path / "a"
    seq.save(path)
    assert main(["inspect", str(path)]) == 0
    facts = dict(re.findall(r"^  (.{16})(.*)$", capsys.readouterr().out, re.MULTILINE))
    assert {name.strip(): fact for name, fact in facts.items()}.items() >= {
        "format": "int3",
        "identity": r"a\x1b[0m",
        "policy": "snapkv window=8.0",
        "window": "none (x2), 50",
        "tokens seen": "1,000",
        "tokens visible": "350 a head, from 50 to 500",
    }.items()

    damaged = bytearray(path.read_bytes())
    damaged[-1000] ^= 1
    path.write_bytes(damaged)
    assert main(["inspect", str(path)]) == 1
    output, errors = capsys.readouterr()
    assert (output, errors.count("\n"), "checksum" in errors) == ("", 1, True)


@pytest.mark.parametrize(("model_type", "tokens"), [("llama", 3), ("llama", 1000), ("gemma2", 901)])
def test_size_says_what_a_cache_takes_without_the_weights(tmp_path, capsys, model_type, tokens):
    model = tiny_model(model_type)
    model.config.save_pretrained(tmp_path)
    assert main(["size", str(tmp_path), "--tokens", str(tokens)]) == 0
    sizes = dict(re.findall(r"(\w+) +([\d,]+) bytes", capsys.readouterr().out))
    assert list(sizes) == FORMATS
    for format, size in sizes.items():
        cache = TightCache(model, format=format, dtype="float16")
        model(random_ids(tokens), past_key_values=cache)
        assert size == f"{cache.stats().bytes:,}"


@pytest.mark.parametrize("model_type", ["deepseek_v3", "gemma4_text", "qwen3_5"])
def test_size_knows_latents_shared_layers_and_recurrent_states(tmp_path, capsys, model_type):
    model = shrunken_model(model_type, torch.bfloat16)
    model.config.save_pretrained(tmp_path)
    assert main(["size", str(tmp_path), "--tokens", "900"]) == 0
    printed = capsys.readouterr().out
    cache = TightCache(model, format="int4")
    model(input_ids=random_ids(900), past_key_values=cache)
    assert cache.sequences[0].length() == 900
    assert re.search(rf"int4 +{cache.stats().bytes:,} bytes", printed)
    assert ("Recurrent layers add" in printed) == (model_type == "qwen3_5")


def test_size_takes_a_gguf_file(tmp_path, capsys):
    path = tiny_gguf.write("wide", tmp_path / "model.gguf")
    assert main(["size", str(path), "--tokens", "4100"]) == 0
    exact = re.search(r"exact +([\d,]+)", capsys.readouterr().out)[1]
    assert int(exact.replace(",", "")) == pytest.approx(4100 * 8192, rel=0.02)
    path.write_bytes(path.read_bytes()[:100])
    assert main(["size", str(path)]) == 1
    assert "is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--version", f"tightkv {tightkv.__version__}"),
        ("size none.gguf", "cannot read the model"),
        ("size ./none", "not a folder with a config.json"),
        ("ask text Why? --model model.gguf", "tightkv run -- llama-cli"),
        ("eval text --model model.gguf --keep 0.5", "--keep does not apply to a GGUF file"),
        ("eval text --model text", "not in the GGUF format"),
        ("eval text --policy echo", "--policy has no effect"),
    ],
)
def test_an_answer_that_needs_no_model_comes_without_torch(tmp_path, arguments, said):
    (tmp_path / "text").write_text("Some words.")
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    program = "import sys; sys.modules['torch'] = None; from tightkv._cli import main; main()"
    command = [sys.executable, "-c", program, *arguments.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert said in result.stdout + result.stderr
