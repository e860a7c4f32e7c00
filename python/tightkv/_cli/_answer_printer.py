"""Prints an answer while it is generated."""

import sys

import torch
from transformers import PreTrainedTokenizerBase, TextStreamer

from tightkv._cli._terminal import inert


class AnswerPrinter(TextStreamer):
    """To standard output: as it is for a file or a pipe, and made inert for a terminal."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self.tokens: list[int] = []

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self.tokens += value.flatten().tolist()
        super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        super().on_finalized_text(inert(text) if sys.stdout.isatty() else text, stream_end)
