"""A Context of version 1 opens in every release. See tests/data/snapshots/README.md."""

import shutil

import pytest

from reference import error
from released_files import (
    CONTEXT_OPTIONS,
    QUESTION,
    TEXT,
    VERSION_1,
    model_and_tokenizer,
    next_logits,
    read_rows,
)
from tightkv.transformers import Context

FOLDER = VERSION_1 / "context"


def assert_goes_on_as_it_did(model, context):
    logits, answer = read_rows(FOLDER / "context.txt")
    assert error(next_logits(model, context), logits) < 0.02
    assert list(context.ask(QUESTION, 3).encode()) == answer.tolist()


def test_a_saved_context_knows_its_model_and_answers_as_it_did(isa):
    model, tokenizer = model_and_tokenizer()
    assert_goes_on_as_it_did(model, Context.load(model, tokenizer, FOLDER / "context.safetensors"))


def test_a_stored_context_is_not_read_again(tmp_path):
    model, tokenizer = model_and_tokenizer()
    store = shutil.copytree(FOLDER / "store", tmp_path / "store")
    with model.get_input_embeddings().register_forward_pre_hook(lambda *_: pytest.fail("a miss")):
        context = Context(model, tokenizer, TEXT, store=store, **CONTEXT_OPTIONS)
    assert_goes_on_as_it_did(model, context)
