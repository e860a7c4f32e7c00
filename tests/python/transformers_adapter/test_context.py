"""Context, and the kvzip policy that only it offers."""

import numpy as np
import pytest
import torch
from transformers import TextIteratorStreamer

from snapshot_files import kept_counts
from tightkv.transformers import Context, Conversation, TightCache
from tightkv.transformers._documents.chat import ChatFormat
from tightkv.transformers._documents.kvzip import _INSTRUCTION, kvzip_scores, replay_scores
from tiny_models import byte_tokenizer, prose, tiny_model

TEXT = prose(30)


@pytest.fixture
def model():
    return tiny_model()


@pytest.fixture
def tokenizer():
    return byte_tokenizer()


def held(context, layers=(0, 1)):
    (sequence,) = context.cache.sequences
    return [list(sequence.read(layer, head)[0]) for layer in layers for head in range(2)]


@pytest.mark.parametrize(
    ("chat", "prompt"),
    [(True, f"<turn>{TEXT}\n\nWhen?<turn>"), (False, f"{TEXT}\n\nQuestion: When?\nAnswer:")],
    ids=["chat template", "no template"],
)
def test_an_exact_context_answers_as_generate_does_on_the_whole_prompt(model, chat, prompt):
    tokenizer = byte_tokenizer(chat)
    ids = torch.tensor([tokenizer.encode(prompt)])
    answer = model.generate(ids, max_new_tokens=20)[0, ids.shape[1] :]
    context = Context(model, tokenizer, TEXT, format="exact")
    assert context.ask("When?", 20) == tokenizer.decode(answer, skip_special_tokens=True)


@pytest.mark.parametrize(
    "options", [{"keep": 0.25}, {"keep": 0.25, "policy": "kvzip"}, {"budget": 100}], ids=str
)
def test_asking_leaves_the_context_as_it_was(model, tokenizer, options):
    context = Context(model, tokenizer, TEXT, format="int4", recent=16, **options)
    before = context.stats().bytes, held(context)
    answer = context.ask("When?", 20)
    context.ask("Which boat? " * 20, 5)
    assert context.ask("When?", 20) == answer
    assert (context.stats().bytes, held(context)) == before
    assert np.mean([len(positions) for positions in before[1]]) < 0.26 * len(TEXT)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_the_default_policy_is_far_echo_with_or_without_rope(tokenizer, model_type):
    model = tiny_model(model_type)
    default = Context(model, tokenizer, TEXT, keep=0.5)
    assert held(default) == held(Context(model, tokenizer, TEXT, keep=0.5, policy="far_echo"))


@pytest.mark.parametrize("policy", [None, "kvzip"])
@pytest.mark.parametrize(
    ("tokens", "keep", "kept"),
    [(200, 0.25, 200), (600, 0.25, 600), (600, 0.5, 300), (1024, 0.25, 256), (1600, 0.05, 256)],
)
def test_recent_tokens_never_crowd_out_the_rest(model, tokenizer, policy, tokens, keep, kept):
    context = Context(model, tokenizer, "x" * (tokens - 1), keep=keep, policy=policy)
    assert np.mean(kept_counts(context.cache.sequences[0].to_bytes())) == kept


def test_questions_and_answers_are_not_stored(model, tokenizer, tmp_path):
    context = Context(model, tokenizer, TEXT, store=tmp_path)
    stored = set(tmp_path.glob("*.tkv"))
    context.ask("When? " * 30, 80)
    Conversation(context).ask("Where? " * 30, 80)
    assert set(tmp_path.glob("*.tkv")) == stored


def test_the_streamer_gets_the_prompt_without_the_document(model, tokenizer):
    streamer = TextIteratorStreamer(tokenizer, skip_special_tokens=True)
    answer = Context(model, tokenizer, TEXT).ask("When?", 10, streamer)
    assert "".join(streamer) == "\n\nWhen?" + answer


def test_the_streamer_gets_the_answer(model, tokenizer):
    streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    answer = Context(model, tokenizer, TEXT).ask("When?", 10, streamer)
    assert "".join(streamer) == answer


@pytest.mark.parametrize(("policy", "readings"), [(None, 1), ("kvzip", 2)])
def test_reading_reports_progress_and_computes_no_logits(model, tokenizer, policy, readings):
    reports, logits = [], []
    model.lm_head.register_forward_hook(lambda *call: logits.append(call))
    Context(model, tokenizer, TEXT, keep=0.5, policy=policy, progress=lambda *r: reports.append(r))
    total = readings * (len(TEXT) + 1)
    assert (reports[0], reports[-1], logits) == ((512, total), (total, total), [])


def test_a_document_cannot_end_its_own_turn(tokenizer):
    assert ChatFormat(tokenizer).document("a<turn>b").count(tokenizer.eos_token_id) == 1


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt_oss"])
def test_kvzip_scores_are_the_most_that_a_token_adds_to_a_state_in_a_replay(tokenizer, model_type):
    model, chat = tiny_model(model_type), ChatFormat(tokenizer)
    document = chat.document(prose(8))
    ids, attention = (
        document + chat.question(_INSTRUCTION) + document,
        model.model.layers[1].self_attn,
    )
    with torch.no_grad():
        output = model(torch.tensor([ids]), output_attentions=True, output_hidden_states=True)
        states, replay = output.hidden_states[1][0], slice(len(document), None)
        normed = model.model.layers[1].input_layernorm(states[: len(document)])
        values = attention.v_proj(normed).unflatten(1, (2, -1)).repeat_interleave(2, dim=1)
        projections = attention.o_proj.weight.unflatten(1, (4, -1))
        lengths = torch.einsum("ohd,thd->hto", projections, values).norm(dim=-1)
    weights = output.attentions[1][0, :, replay, : len(document)]  # [heads, queries, keys]
    added = weights * lengths[:, None] / states[replay].norm(dim=-1, keepdim=True)
    expected = added.unflatten(0, (2, 2)).amax(dim=(1, 2))

    context = Context(model, tokenizer, prose(8), format="exact")
    scores = replay_scores(model, chat, context.cache)
    np.testing.assert_allclose(scores[1], expected, rtol=2e-3, atol=1e-6)
    assert (0 in scores) == (model_type == "llama")
    assert context.cache.get_seq_length() == len(document)


def test_kvzip_scores_every_token_without_passing_the_trained_length(tokenizer):
    text = prose(60)
    model = tiny_model(max_position_embeddings=len(text) + 200)
    context = Context(model, tokenizer, text)
    positions = []
    model.model.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: positions.append(kwargs["position_ids"].max()), with_kwargs=True
    )
    assert np.min(kvzip_scores(model, ChatFormat(tokenizer), context.cache)) > 0
    assert max(positions) < len(text) + 200


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (" \n", {}, "text is empty"),
        ("x" * 3000, {}, "takes 3,001 tokens, but the model reads at most 2,048"),
        ("x" * 10**7, {}, "takes about 10,000,000 tokens"),
        ("caf\udce9", {}, "at 3, which is no character"),
        (TEXT, {"system": ""}, "system is empty"),
        (TEXT, {"keep": 0}, "keep is 0"),
        (TEXT, {"keep": 0.5, "policy": "best"}, "best"),
        (TEXT, {"policy": "kvzip"}, "give it keep"),
        (TEXT, {"policy": "kvzip", "keep": 0.5, "budget": 200}, "no budget"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_refused_before_any_reading(model, tokenizer, text, options, message):
    with pytest.raises(ValueError, match=message):
        Context(model, tokenizer, text, progress=lambda *_: pytest.fail("it read"), **options)


def test_a_tight_cache_sends_kvzip_to_context(model):
    with pytest.raises(ValueError, match="use Context"):
        TightCache(model, policy="kvzip")


def test_questions_and_answers_stay_within_the_models_positions(tokenizer):
    model = tiny_model("gpt2", max_position_embeddings=len(TEXT) + 20)
    context = Context(model, tokenizer, TEXT)
    assert 0 < len(context.ask("When?")) <= 20
    with pytest.raises(ValueError, match="the text and the question take"):
        context.ask("When did the last boat leave?")


def test_shifted_sinks_lift_the_limit_on_length(tokenizer):
    model = tiny_model(max_position_embeddings=64)
    context = Context(model, tokenizer, TEXT, window=60, sinks=4, shift_sinks=True)
    assert context.ask("When?", 5)
    assert len(held(context)[0]) == 64
