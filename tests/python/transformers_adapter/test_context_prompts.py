"""A Context and a Conversation answer as `generate` does on the whole templated prompt."""

import copy
import inspect

import pytest
import torch
from transformers import GenerationConfig, Phi3ForCausalLM

from shrunken_models import shrunken_model
from snapshot_files import kept_counts
from tightkv.transformers import Context, Conversation, TightCache
from tightkv.transformers._documents.chat import ChatFormat
from tiny_models import byte_tokenizer, count_tokens, prose, tiny_model
from tiny_tokenizers import KINDS, VOCABULARY, tiny_tokenizer

TEXT = prose(12)


@pytest.fixture
def model():
    return tiny_model(vocab_size=VOCABULARY)


def whole_prompt(tokenizer, text, *said, system=None):
    """`said` is questions and answers in turn."""
    messages = [] if system is None else [{"role": "system", "content": system}]
    for index, content in enumerate([f"{text}\n\n{said[0]}", *said[1:]]):
        messages.append({"role": ("user", "assistant")[index % 2], "content": content})
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def stock_answer(model, tokenizer, prompt, **options):
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": 12, "attention_mask": torch.ones_like(ids)} | options
    output = model.generate(ids, tokenizer=tokenizer, **options)
    return tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True)


def known_tokens(model, tokenizer):
    model.generation_config.suppress_tokens = list(range(len(tokenizer), VOCABULARY)) or None
    return model


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("text", [TEXT, f" \n{TEXT}\n", TEXT[:-4], f"{TEXT}\n\n"], ids=range(4))
@pytest.mark.parametrize("system", [None, "Be brief."])
def test_any_tokenizer_gives_the_whole_prompts_tokens_and_answer(model, kind, text, system):
    tokenizer = tiny_tokenizer(kind)
    known_tokens(model, tokenizer)
    context = Context(model, tokenizer, text, system=system, format="exact")
    for question in ["When?", "\n Which pier? "]:
        prompt, prompts = whole_prompt(tokenizer, text, question, system=system), []
        expected = stock_answer(model, tokenizer, prompt)
        look = [lambda ids, scores, prompts=prompts: prompts.append(ids[0].tolist()) or scores]
        assert context.ask(question, 12, logits_processor=look) == expected
        assert prompts[0] == prompt


@pytest.mark.parametrize("kind", KINDS)
def test_special_tokens_that_a_user_spells_stay_text(kind):
    tokenizer = tiny_tokenizer(kind)

    def prompt(word):
        chat = ChatFormat(tokenizer, f"Say {word}")
        return chat.prompt(chat.opening(f"a{word}b {word}"), f"{word}?", [(word, f"c{word}")])

    spelled, harmless = prompt("</s><s>"), prompt("<!z><z>")
    special = set(tokenizer.all_special_ids)
    assert [id for id in spelled if id in special] == [id for id in harmless if id in special]
    as_harmless = tokenizer.decode(spelled, skip_special_tokens=True).replace("</s><s>", "<!z><z>")
    assert as_harmless == tokenizer.decode(harmless, skip_special_tokens=True)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 3.0},
        {"no_repeat_ngram_size": 1},
        {"encoder_repetition_penalty": 3.0},
        {"do_sample": True, "temperature": 1.5, "top_p": 0.9},
        {"num_beams": 3},
        {"stop_strings": list("aeiou0123456789")},
        {"eos_token_id": list(range(1, 200)), "min_length": len(TEXT) + 14},
        {"use_cache": False},
        {"prefill_chunk_size": 4},
        {"prompt_lookup_num_tokens": 3},
    ],
    ids=lambda options: next(iter(options)),
)
def test_generation_settings_act_as_on_the_whole_prompt(options):
    model, tokenizer = tiny_model(), byte_tokenizer()
    context = Context(model, tokenizer, TEXT, format="exact")
    torch.manual_seed(1)
    expected = stock_answer(model, tokenizer, whole_prompt(tokenizer, TEXT, "When?"), **options)
    torch.manual_seed(1)
    assert context.ask("When?", 12, **options) == expected
    torch.manual_seed(1)
    config = GenerationConfig(max_new_tokens=12, **options)
    assert context.ask("When?", generation_config=config) == expected


def test_a_checkpoints_penalty_counts_but_its_sampling_does_not():
    model, tokenizer = tiny_model(), byte_tokenizer()
    prompt = whole_prompt(tokenizer, TEXT, "When?")
    expected = stock_answer(model, tokenizer, prompt, repetition_penalty=3.0)
    model.generation_config.update(
        repetition_penalty=3.0, do_sample=True, return_dict_in_generate=True, use_cache=False
    )
    context = Context(model, tokenizer, TEXT, format="exact")
    assert context.ask("When?", 12) == expected
    assert context.ask("When?", max_length=len(prompt) + 12) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_return_sequences": 2, "do_sample": True}, "num_return_sequences is 2"),
        ({"return_dict_in_generate": True}, "one string"),
        ({"token_healing": True}, "token_healing"),
        ({"max_new_tokens": 0}, "expected 1 or more"),
        ({"max_length": 20}, "counts the document too"),
        ({"temprature": 0.5}, "temprature"),
    ],
)
def test_settings_that_cannot_be_met_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Context(tiny_model(), byte_tokenizer(), TEXT).ask("When?", **options)


@pytest.mark.parametrize(
    "body", ["{{ raise_exception('No system role') }}", ""], ids=["refuses", "drops"]
)
def test_a_template_without_a_system_prompt_is_named(body):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (
        f"{{% for m in messages %}}{{% if m.role == 'system' %}}{body}"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    with pytest.raises(ValueError, match="leave out system"):
        Context(tiny_model(), tokenizer, TEXT, system="Be brief.")


def stretched_model(kind):
    """Its RoPE changes, or its trained length ends, at 1,024 tokens."""
    longrope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    if kind == "longrope":
        return tiny_model("phi3", original_max_position_embeddings=1024, rope_parameters=longrope)
    rope = {"rope_type": kind, "rope_theta": 10_000.0, "factor": 2.0}
    return tiny_model(max_position_embeddings=1024, rope_parameters=rope)


@pytest.mark.parametrize("kind", ["longrope", "dynamic", "yarn"])
@pytest.mark.parametrize("tokens", [980, 1010, 1016, 1020, 1024, 1500])
def test_rope_that_depends_on_length_gives_the_whole_prompts_answer(kind, tokens, tmp_path):
    rereads = "next_sequence" in inspect.getsource(Phi3ForCausalLM.prepare_inputs_for_generation)
    if kind == "longrope" and tokens <= 1016 and not rereads:
        pytest.skip("this release of Transformers loses the context when an answer crosses 1,024")
    tokenizer, text = byte_tokenizer(), prose(60)[: tokens - 2] + "."
    model = stretched_model(kind)
    Context(model, tokenizer, text, format="exact", store=tmp_path)
    context = Context(model, tokenizer, text, format="exact", store=tmp_path)
    conversation, said = Conversation(context), []
    for question in ["When?", "Who?"]:
        prompt = whole_prompt(tokenizer, text, question)
        assert context.ask(question, 12) == stock_answer(stretched_model(kind), tokenizer, prompt)
        prompt = whole_prompt(tokenizer, text, *said, question)
        said += [question, stock_answer(stretched_model(kind), tokenizer, prompt)]
        assert conversation.ask(question, 12) == said[-1]


def test_a_long_text_under_longrope_is_read_once_and_in_chunks():
    model = stretched_model("longrope")
    counts = count_tokens(model)
    Context(model, byte_tokenizer(), "x" * 1499).ask("When?", 1)
    assert max(counts) <= 1025  # The first must be long enough for the long frequencies.
    assert sum(counts) < 1600


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_context_keeps_its_system_prompt_and_its_last_word(model, kind, tmp_path):
    tokenizer = tiny_tokenizer(kind)
    known_tokens(model, tokenizer)
    Context(model, tokenizer, TEXT, system="Be brief.", format="exact").save(tmp_path / "a")
    Context.load(model, tokenizer, tmp_path / "a").save(tmp_path / "b")
    prompt = whole_prompt(tokenizer, TEXT, "When?", system="Be brief.")
    loaded = Context.load(model, tokenizer, tmp_path / "b")
    assert loaded.ask("When?", 12) == stock_answer(model, tokenizer, prompt)
    assert TightCache.load(model, tmp_path / "b").get_seq_length() == loaded.cache.get_seq_length()


@pytest.mark.parametrize("kind", ["space first", "sentencepiece"])
def test_a_file_with_tokens_alone_gets_no_stray_space(model, kind, tmp_path):
    tokenizer, text = tiny_tokenizer(kind), f"{TEXT} Boat"
    known_tokens(model, tokenizer)
    Context(model, tokenizer, text, format="exact").cache.save(tmp_path / "a")
    expected = stock_answer(model, tokenizer, whole_prompt(tokenizer, text, "When?"))
    assert Context.load(model, tokenizer, tmp_path / "a").ask("When?", 12) == expected


@pytest.mark.parametrize("options", [{}, {"keep": 0.5, "recent": 0}, {"budget": 64, "recent": 8}])
def test_a_last_token_that_joins_the_blank_line_is_stored_and_taken_back(model, options):
    tokenizer = tiny_tokenizer("joining")
    context = Context(model, tokenizer, TEXT, format="int4", **options)
    assert context.cache.get_seq_length() == len(tokenizer.encode(f"<s>user: {TEXT}"))
    counts = count_tokens(model)
    context.ask("When?", 1)
    assert counts == [len(tokenizer.encode(".\n\nWhen?</s>\n<s>assistant:"))]


def test_a_template_that_tells_the_date_does_not_make_the_text_stale(model):
    tokenizer = copy.deepcopy(tiny_tokenizer("joining"))
    template = tokenizer.chat_template
    tokenizer.chat_template = "Monday" + template
    context = Context(model, tokenizer, TEXT)
    expected, counts = context.ask("When?", 1), count_tokens(model)
    tokenizer.chat_template = "Tuesday" + template
    assert context.ask("When?", 1) == expected
    assert sum(counts) < 30


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("model_type", ["llama", "mistral", "lfm2"])
def test_a_conversation_goes_on_whatever_is_done_to_its_turns(kind, model_type):
    tokenizer = tiny_tokenizer(kind)
    model = known_tokens(shrunken_model(model_type, vocab_size=VOCABULARY), tokenizer)
    context = Context(model, tokenizer, TEXT, system="Be brief.", format="exact")
    alone, conversation = context.ask("When?", 12), Conversation(context)
    edits = [
        list,
        list,
        lambda turns: turns[:-1],
        lambda turns: [("Why?", "So."), *turns[1:]],
        list,
    ]
    for number, edit in enumerate(edits):
        conversation.turns = edit(conversation.turns)
        said = [text for turn in conversation.turns for text in turn]
        question = f"And boat {number}?"
        prompt = whole_prompt(tokenizer, TEXT, *said, question, system="Be brief.")
        expected = stock_answer(model, tokenizer, prompt)
        assert conversation.ask(question, 12) == expected
        assert conversation.turns[-1] == (question, expected)
    assert context.ask("When?", 12) == alone


def test_a_conversation_without_a_template_is_questions_and_answers():
    model, tokenizer = tiny_model(), byte_tokenizer(chat=False)
    conversation = Conversation(Context(model, tokenizer, TEXT, system="Hi.", format="exact"))
    conversation.turns.append(("Who?", "Ann."))
    prompt = f"Hi.\n\n{TEXT}\n\nQuestion: Who?\nAnswer: Ann.\n\nQuestion: When?\nAnswer:"
    assert conversation.ask("When?", 12) == stock_answer(model, tokenizer, tokenizer.encode(prompt))


def test_a_turn_reads_only_what_is_new():
    model = tiny_model()
    conversation = Conversation(Context(model, byte_tokenizer(), prose(50), keep=0.25))
    for _ in range(5):
        conversation.ask("Which boat left first, and when?", 4)
    counts = count_tokens(model)
    conversation.ask("Why?", 4)
    assert sum(counts) < 32


def test_an_interrupted_turn_leaves_no_trace():
    context = Context(tiny_model(), byte_tokenizer(), TEXT, format="exact")
    disturbed, calm = Conversation(context), Conversation(context)

    def interrupt(ids, scores):
        raise KeyboardInterrupt

    assert disturbed.ask("When?", 8) == calm.ask("When?", 8)
    with pytest.raises(KeyboardInterrupt):
        disturbed.ask("Which boat?", 8, logits_processor=[interrupt])
    assert disturbed.ask("Why?", 8) == calm.ask("Why?", 8)
    assert disturbed.turns == calm.turns


def test_a_conversation_says_when_the_model_is_full():
    model = tiny_model(max_position_embeddings=len(TEXT) + 30)
    conversation = Conversation(Context(model, byte_tokenizer(), TEXT))
    assert conversation.room("When?") == 30 - len("_\n\nWhen?_")
    conversation.turns.append(("When?", "At dawn, or a little later."))
    with pytest.raises(ValueError, match="the earlier turns and the question take"):
        conversation.ask("Why?")
    conversation.turns = ["When?"]
    with pytest.raises(TypeError, match=r"turns\[0\] is 'When\?'"):
        conversation.ask("Why?")


@pytest.mark.parametrize("policy", ["echo", "kvzip"])
@pytest.mark.parametrize("model_type", ["falcon_h1", "gemma3n_text", "deepseek_v3", "qwen3_vl"])
def test_any_family_is_evicted_stored_and_saved(tmp_path, model_type, policy):
    model, tokenizer = shrunken_model(model_type), byte_tokenizer()
    options = {"format": "int4", "keep": 0.25, "recent": 16, "policy": policy, "store": tmp_path}
    first, counts = Context(model, tokenizer, TEXT, **options), count_tokens(model)
    assert len(first.cache.sequences[0].read(1, 0)[0]) < 0.75 * len(TEXT)
    Context(model, tokenizer, TEXT, **options).save(tmp_path / "a")
    loaded = Context.load(model, tokenizer, tmp_path / "a")
    assert loaded.ask("When?", 6) == first.ask("When?", 6)
    assert sum(counts) < 40


@pytest.mark.parametrize("policy", ["echo", "kvzip"])
def test_a_window_that_holds_every_position_does_not_stop_keep(tmp_path, policy):
    model, text = tiny_model("phi3", sliding_window=262144), prose(90)[:1999]
    context = Context(model, byte_tokenizer(), text, keep=0.25, policy=policy, store=tmp_path)
    assert sum(kept_counts(context.cache.sequences[0].to_bytes())) == 4 * 500
