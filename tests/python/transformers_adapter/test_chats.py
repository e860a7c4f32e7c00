"""A chat goes on whatever happened to its history."""

import random

import numpy as np
import pytest
import torch

from census import answer, assert_same_answer
from shrunken_models import shrunken_model
from tightkv.transformers import ModelStore, TightCache
from tiny_models import count_tokens, random_ids, tiny_model


class RandomChat:
    """Conversations in the rows of one batch, which is padded afresh for every turn."""

    def __init__(self, model, rows, seed, **options):
        self.model, self.random = model, random.Random(seed)
        self.options = options
        self.cache = TightCache(model, **options)
        self.rows = [[self.message()] for _ in range(rows)]

    def message(self):
        return self.random.choices(range(1, 256), k=self.random.choice([1, 3, 20, 90]))

    def change(self, messages):
        place = self.random.randrange(len(messages))
        match self.random.choice(["append"] * 3 + ["edit", "regenerate", "drop", "retokenize"]):
            case "append":
                messages.append(self.message())
            case "edit":
                messages[place:] = [messages[place][:10] + self.message()]
            case "regenerate" if len(messages) > 1:
                messages.pop()
            case "drop" if len(messages) > 1:
                del messages[place]
            case "retokenize":
                messages[-1][-2:] = self.message()

    def batch(self):
        rows = [[token for message in messages for token in message] for messages in self.rows]
        ids = torch.tensor([[0] * (max(map(len, rows)) - len(row)) + row for row in rows])
        return ids, (ids != 0).long()

    def fail(self):
        passes = iter(range(self.random.randrange(3), -1, -1))

        def interrupt(*_):
            if next(passes) == 0:
                raise KeyboardInterrupt

        layer = [m for m in self.model.modules() if type(m).__name__.endswith("DecoderLayer")][-1]
        with layer.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
            answer(self.model, *self.batch(), self.cache)

    def turn(self, path):
        for messages in self.rows:
            self.change(messages)
        match self.random.choice(["fail", "save", "fork", None, None]):
            case "fail":
                self.fail()
            case "save":
                self.cache.save(path)
                self.cache = TightCache.load(self.model, path, **self.options)
            case "fork":
                self.cache = self.cache.fork()
        expected = answer(self.model, *self.batch(), suppress_tokens=[0])
        found = answer(self.model, *self.batch(), self.cache, suppress_tokens=[0])
        assert_same_answer(found, expected)
        for messages, row in zip(self.rows, expected[0], strict=True):
            messages.append(row[-4:].tolist())


@pytest.mark.parametrize(
    "model_type", ["llama", "gemma4_text", "llama4_text", "falcon_h1", "jamba", "qwen3_vl"]
)
@pytest.mark.parametrize(("rows", "stores"), [(1, False), (1, True), (2, False), (2, True)])
def test_random_chats_give_the_logits_of_a_fresh_stock_run(tmp_path, model_type, rows, stores):
    model = shrunken_model(model_type)
    options = {"store": ModelStore(model, format="exact")} if stores else {"format": "exact"}
    chat = RandomChat(model, rows, f"{model_type} {rows} {stores}", **options)
    for _ in range(8):
        chat.turn(tmp_path / "chat")


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "lfm2"])
def test_a_turn_reads_little_more_than_what_changed(model_type):
    def tokens_read(ids, **options):
        counts.clear()
        output = answer(model, ids, cache=cache, **options)[0]
        return output, sum(counts) - (output.shape[1] - ids.shape[1] - 1)

    model = shrunken_model(model_type)
    cache, counts, prompt = TightCache(model), count_tokens(model), random_ids(300)
    first, _ = tokens_read(prompt)
    second = torch.cat([first, random_ids(200, seed=1)], dim=1)
    assert tokens_read(second, max_new_tokens=150)[1] == 201
    assert tokens_read(second)[1] <= 16  # Regenerated.
    assert tokens_read(torch.cat([first, random_ids(30, seed=2)], dim=1))[1] <= 16 + 4 + 30


def test_a_long_reply_can_be_cropped_off_a_window_without_reading_anything():
    model, ids = tiny_model("gpt_oss", sliding_window=128), random_ids(310)
    cache = TightCache(model, format="exact")
    model.generate(ids[:, :300], past_key_values=cache, max_new_tokens=220)
    counts = count_tokens(model)
    cache.crop(-219)
    assert not counts
    actual = model(ids[:, 300:], past_key_values=cache).logits
    torch.testing.assert_close(actual, model(ids).logits[:, 300:], atol=3e-4, rtol=0)


def test_protected_positions_outlive_an_edit_of_the_first_token():
    model = tiny_model()
    cache = TightCache(model, policy="streaming", budget=64, recent=16)
    model(random_ids(30), past_key_values=cache)
    cache.sequences[0].protect(range(30))
    answer(model, random_ids(400, seed=1), cache=cache)
    assert list(cache.sequences[0].read(0, 0)[0][:30]) == list(range(30))


@pytest.mark.parametrize("model_type", ["llama", "glm4", "smollm3", "deepseek_v3", "qwen3_vl"])
def test_remove_hides_tokens_and_closes_their_gap_without_reading_again(model_type):
    # The stock run hides the same tokens from the last ones, and moves the first ones up to them.
    model, ids = shrunken_model(model_type), random_ids(200)
    cache = TightCache(model, format="exact")
    model(input_ids=ids[:, :30], position_ids=torch.arange(30)[None], past_key_values=cache)
    model(input_ids=ids[:, 30:190], past_key_values=cache)
    cache.remove(30, 130)
    counts = count_tokens(model)
    shorter = torch.cat([ids[:, :30], ids[:, 130:]], dim=1)
    found = answer(model, shorter, cache=cache, max_new_tokens=1)[1][0]
    assert counts == [10]

    stock = model(input_ids=ids[:, :190], use_cache=True).past_key_values
    moved = model(input_ids=ids[:, :30], position_ids=torch.arange(100, 130)[None], use_cache=True)
    for layer, start in zip(stock.layers, moved.past_key_values.layers, strict=True):
        layer.keys = torch.cat([start.keys, layer.keys[:, :, 130:]], dim=2)
        layer.values = torch.cat([start.values, layer.values[:, :, 130:]], dim=2)
    positions = torch.arange(190, 200)[None]
    expected = model(input_ids=ids[:, 190:], position_ids=positions, past_key_values=stock)
    torch.testing.assert_close(found, expected.logits[:, -1], atol=1e-3, rtol=0)


def test_remove_counts_columns_in_a_padded_batch_and_survives_a_snapshot(tmp_path):
    model, ids = tiny_model(num_hidden_layers=1), random_ids(100, rows=2)
    mask = (torch.arange(100) >= torch.tensor([[0], [20]])).long()
    cache = TightCache(model, format="exact")
    answer(model, ids, mask, cache)
    cache.remove(10, 50)
    cache.save(tmp_path / "a")
    kept = np.r_[:10, 50:100]
    expected, counts = answer(model, ids[:, kept], mask[:, kept]), count_tokens(model)
    cache = TightCache.load(model, tmp_path / "a")
    assert_same_answer(answer(model, ids[:, kept], mask[:, kept], cache), expected)
    assert counts[0] == 2


@pytest.mark.parametrize(
    ("model_type", "start", "stop", "message"),
    [
        ("llama", 5, 21, "0 <= start <= stop <= 20"),
        ("llama", -1, 5, "start -1"),
        ("lfm2", 5, 10, "Layer 0 has a recurrent state.*shorter conversation"),
        ("gpt2", 5, 10, "Layer 0's keys follow no RoPE.*shorter conversation"),
    ],
)
def test_a_removal_that_cannot_be_made_is_refused(model_type, start, stop, message):
    model = shrunken_model(model_type)
    cache = TightCache(model)
    model(random_ids(20), past_key_values=cache)
    with pytest.raises(ValueError, match=message):
        cache.remove(start, stop)
    assert cache.get_seq_length() == cache.sequences[0].length() == 20


@pytest.mark.parametrize("stores", [False, True])
def test_padding_inside_a_row_never_stands_in_for_none_in_a_recurrent_state(stores):
    model, ids = shrunken_model("falcon_h1"), random_ids(140)
    store = ModelStore(model, format="exact") if stores else None
    cache, real = TightCache(model, format="exact", store=store), torch.arange(140) // 4 != 30
    for inputs in [(ids, real[None].long()), (ids[:, real], None), (ids, real[None].long())]:
        assert_same_answer(answer(model, *inputs, cache), answer(model, *inputs))
