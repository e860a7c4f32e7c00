"""Hides a pass code in a long text, then asks for it with the stock cache and with tightkv."""

import argparse
import sys
from dataclasses import dataclass

import torch
import transformers
from rich.progress import Progress
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Cache,
    DynamicCache,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from pass_code import PASS_CODE, first_sentence, make_prompt
from tightkv._measure.machine import describe_machine
from tightkv._measure.output import plain_console, table
from tightkv._measure.timing import Stopwatch
from tightkv.transformers import TightCache
from tightkv.transformers._keyword import passing

CHUNK = 512
DECODE_STEPS = 64


@dataclass
class Run:
    answer: str
    bytes: int
    prefill_rate: float  # Tokens per second, like the next.
    decode_rate: float


def as_chat(tokenizer: PreTrainedTokenizerBase, message: str) -> list[int]:
    chat = [{"role": "user", "content": message}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return list(tokenizer.encode(str(prompt), add_special_tokens=False))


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
        logits: torch.Tensor = model(ids, **passing(cache), logits_to_keep=1).logits
        return logits.argmax(dim=-1)

    with Stopwatch() as reading:
        for chunk in bar.track(prompt.split(CHUNK, dim=1), description=f"{name}: reading"):
            token = next_token(chunk)
    size = cache_bytes(cache)

    # Decoding goes on past the answer's end, so that both caches are timed on as many steps.
    answer = []
    with Stopwatch() as decoding:
        for _ in bar.track(range(DECODE_STEPS), description=f"{name}: answering"):
            answer.append(int(token))
            token = next_token(token)

    if tokenizer.eos_token_id in answer:
        answer = answer[: answer.index(tokenizer.eos_token_id)]
    return Run(
        first_sentence(str(tokenizer.decode(answer))),
        size,
        prefill_rate=prompt.shape[1] / reading.seconds,
        decode_rate=DECODE_STEPS / decoding.seconds,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4000)
    parser.add_argument("--format", default="int4")
    arguments = parser.parse_args()

    console = plain_console()
    if not console.is_terminal:
        transformers.logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    prompt = torch.tensor([make_prompt(lambda text: as_chat(tokenizer, text), arguments.tokens)])
    console.print(f"The pass code {PASS_CODE} is hidden in a prompt of {prompt.shape[1]:,} tokens.")

    caches = {
        "stock float32": DynamicCache(config=model.config),
        f"tightkv {arguments.format}": TightCache(model, format=arguments.format),
    }
    with Progress(console=console, refresh_per_second=2) as bar:
        runs = {name: run(model, tokenizer, prompt, c, name, bar) for name, c in caches.items()}

    headings = "Cache", "Answer", "Bytes", "Prefill,\ntokens/s", "Decode,\ntokens/s"
    rows = (
        [name, r.answer, f"{r.bytes:,}", f"{r.prefill_rate:.0f}", f"{r.decode_rate:.1f}"]
        for name, r in runs.items()
    )
    console.print(table(headings, rows, labels=2))
    stock, tight = runs.values()
    console.print(
        f"tightkv is {stock.bytes / tight.bytes:.1f}x smaller and decodes "
        f"{tight.decode_rate / stock.decode_rate:.1f}x as fast.\n"
        f"On {describe_machine(torch.get_num_threads())}."
    )
    return 0 if PASS_CODE in tight.answer else 1


if __name__ == "__main__":
    sys.exit(main())
