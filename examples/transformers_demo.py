"""Hides a pass code in a long text, then asks for it with the stock cache and with tightkv."""

import argparse
import random
import sys
import time
import warnings
from dataclasses import dataclass

import torch
import transformers
from rich.console import Console
from rich.markup import escape
from rich.progress import Progress
from rich.table import Table
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Cache,
    DynamicCache,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

import tightkv
from tightkv.transformers import TightCache

PASS_CODE = "71542"
CHUNK = 512
DECODE_STEPS = 64

PEOPLE = ["The baker", "A sailor", "The teacher", "An old farmer", "The mayor", "A young painter"]
ACTIONS = ["walked to", "wrote about", "talked about", "waited near", "looked for", "returned to"]
PLACES = ["the harbour", "the mill", "the market", "the orchard", "the station", "the stone bridge"]
TIMES = ["at dawn", "before lunch", "in the rain", "on Sunday", "after the fair", "late at night"]


@dataclass
class Run:
    answer: str
    bytes: int
    prefill_rate: float  # Tokens per second, like the next.
    decode_rate: float


def make_prompt(tokenizer: PreTrainedTokenizerBase, tokens: int) -> torch.Tensor:
    rng = random.Random(0)
    sentences: list[str] = []
    while tokens > 0:
        sentence = " ".join(rng.choice(words) for words in (PEOPLE, ACTIONS, PLACES, TIMES)) + "."
        sentences.append(sentence)
        tokens -= len(tokenizer.tokenize(" " + sentence))
    sentences.insert(len(sentences) // 2, f"The pass code is {PASS_CODE}. Remember it.")
    message = {"role": "user", "content": " ".join(sentences) + "\n\nWhat is the pass code?"}
    prompt = tokenizer.apply_chat_template([message], add_generation_prompt=True, tokenize=False)
    return torch.tensor([tokenizer.encode(str(prompt), add_special_tokens=False)])


def cache_bytes(cache: Cache) -> int:
    if isinstance(cache, TightCache):
        return cache.stats().bytes
    assert isinstance(cache, DynamicCache)
    return sum(keys.nbytes + values.nbytes for keys, values, *_ in cache)


@torch.no_grad()
def run(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompt: torch.Tensor,
    cache: Cache,
    name: str,
    bar: Progress,
) -> Run:
    def next_token(ids: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = model(ids, past_key_values=cache, logits_to_keep=1).logits
        return logits.argmax(dim=-1)

    started = time.perf_counter()
    for chunk in bar.track(prompt.split(CHUNK, dim=1), description=f"{name}: reading"):
        token = next_token(chunk)
    prefilled = time.perf_counter()
    size = cache_bytes(cache)

    # Decoding goes on past the answer's end, so that both caches are timed on as many steps.
    answer = []
    for _ in bar.track(range(DECODE_STEPS), description=f"{name}: answering"):
        answer.append(int(token))
        token = next_token(token)
    finished = time.perf_counter()

    if tokenizer.eos_token_id in answer:
        answer = answer[: answer.index(tokenizer.eos_token_id)]
    first_sentence = "".join(str(tokenizer.decode(answer)).strip().partition(".")[:2])
    return Run(
        first_sentence,
        size,
        prefill_rate=prompt.shape[1] / (prefilled - started),
        decode_rate=DECODE_STEPS / (finished - prefilled),
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--format", default="int4")
    arguments = parser.parse_args()

    # Newer releases of Transformers prefer the keyword `cache`, which older ones do not know.
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")
    console = Console(highlight=False)
    if not console.is_terminal:
        transformers.logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    prompt = make_prompt(tokenizer, arguments.tokens)
    console.print(f"The pass code {PASS_CODE} is hidden in a prompt of {prompt.shape[1]:,} tokens.")

    caches = {
        "stock float32": DynamicCache(config=model.config),
        f"tightkv {arguments.format}": TightCache(model, format=arguments.format),
    }
    with Progress(console=console, refresh_per_second=2) as bar:
        runs = {name: run(model, tokenizer, prompt, c, name, bar) for name, c in caches.items()}

    table = Table("Cache", "Answer", "Bytes", "Prefill,\ntokens/s", "Decode,\ntokens/s")
    for name, result in runs.items():
        rates = f"{result.prefill_rate:.0f}", f"{result.decode_rate:.1f}"
        table.add_row(name, escape(result.answer), f"{result.bytes:,}", *rates)
    console.print(table)
    stock, tight = runs.values()
    console.print(
        f"tightkv is {stock.bytes / tight.bytes:.1f}x smaller and decodes "
        f"{tight.decode_rate / stock.decode_rate:.1f}x as fast.\n"
        f"Instruction set: {tightkv.isa()}, on {torch.get_num_threads()} threads."
    )
    return 0 if PASS_CODE in tight.answer else 1


if __name__ == "__main__":
    sys.exit(main())
