"""Turns text into a model's tokens, and back."""

import ctypes
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import llama_cpp
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

_LONGEST_PIECE = 1024  # Bytes.


class Vocabulary:
    def __init__(self, model: Any) -> None:
        self._handle = llama_cpp.llama_model_get_vocab(model)
        self._template: bytes | None = llama_cpp.llama_model_chat_template(model, None)
        self.size: int = llama_cpp.llama_vocab_n_tokens(self._handle)

    def encode(self, text: str, *, templated: bool = False) -> list[int]:
        """Only a `templated` text may spell out special tokens."""
        data = text.encode()

        def tokenize(room: Any) -> int:
            arguments = data, len(data), room, len(room), True, templated
            return int(llama_cpp.llama_tokenize(self._handle, *arguments))

        room = (llama_cpp.llama_token * -tokenize((llama_cpp.llama_token * 0)()))()
        tokenize(room)
        tokens = list(room)
        # A template may begin with the token that the tokenizer adds.
        doubled = tokens[:2] == [llama_cpp.llama_vocab_bos(self._handle)] * 2
        return tokens[doubled:]

    def prompt(self, message: str, lead: str) -> list[int]:
        """A user's message in the chat template, if any, and the first words of the answer."""
        if not self._template:
            return self.encode(f"{message}\n{lead}")
        eos, bos = llama_cpp.llama_vocab_eos(self._handle), llama_cpp.llama_vocab_bos(self._handle)
        try:
            template = Jinja2ChatFormatter(
                self._template.decode(), self._name(eos), self._name(bos)
            )
            chat = template(messages=[{"role": "user", "content": message}], enable_thinking=False)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise ValueError(
                f"the model's chat template fails with {error!r}; use another model"
            ) from None
        return self.encode(chat.prompt + lead, templated=True)

    def answer(self, tokens: Sequence[int]) -> str:
        """The text, up to the first token that ends a turn."""
        room = ctypes.create_string_buffer(_LONGEST_PIECE)
        data = b""
        for token in takewhile(lambda t: not llama_cpp.llama_vocab_is_eog(self._handle, t), tokens):
            size = llama_cpp.llama_token_to_piece(self._handle, token, room, len(room), 0, False)
            data += room.raw[: max(size, 0)]
        return data.decode(errors="replace")

    def _name(self, token: int) -> str:
        return "" if token < 0 else llama_cpp.llama_vocab_get_text(self._handle, token).decode()
