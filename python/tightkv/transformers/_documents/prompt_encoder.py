"""Tokenizes a prompt as a whole, while special tokens that a user spelled stay text."""

import re
from collections.abc import Callable
from functools import partial

from transformers import PreTrainedTokenizerBase

# Stands before each special token that a user spelled. No valid text has a lone surrogate.
_QUOTED = "\ud800"

# Texts to put before another, so that it is not tokenized as a beginning. Most join no token.
_LEAD_INS = ("0", "\n", "x")


class PromptEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        named = set(tokenizer.all_special_tokens)
        self._special = {
            id: token
            for id, token in tokenizer.added_tokens_decoder.items()
            if token.special or token.content in named
        }
        self._ids = {token.content: id for id, token in self._special.items()}

    def quote(self, text: str) -> str:
        """Marks a user's text for `encode`, so that a document cannot end its own turn."""
        spelled = self._special_pattern(text)
        return re.sub(f"(?={spelled})", _QUOTED, text) if spelled else text

    def encode(self, prompt: str) -> list[int]:
        if _QUOTED not in prompt:
            return self._encode(prompt)
        # The template's own special tokens part the prompt into runs, as they do in a tokenizer.
        first, *rest = re.split(f"(?<!{_QUOTED})({self._special_pattern(prompt)})", prompt)
        ids = [self._ids[name] for name in rest[::2]]
        tokens: list[int] = []
        for before, run, after in zip(
            [None, *ids], [first, *rest[1::2]], [*ids, None], strict=True
        ):
            tokens += self._run(before, run, after)
            tokens += [] if after is None else [after]
        return tokens

    def following(self, prompt: str) -> list[int]:
        """Like `encode`, for the end of a prompt: SentencePiece puts no space before it."""
        return _without_beginning(self.encode, prompt)

    def plain(self, text: str) -> list[int]:
        """Tokens among which none is special, but for the unknown one."""
        spell_out = partial(_without_beginning, partial(self._encode, as_text=True))
        unknown = self._tokenizer.unk_token_id
        tokens = []
        for token in self._encode(text, as_text=True):
            if token in self._special and token != unknown:  # Some vocabularies list them as words.
                tokens += [
                    id for letter in self._special[token].content for id in spell_out(letter)
                ]
            else:
                tokens.append(token)
        return tokens

    def _run(self, before: int | None, run: str, after: int | None) -> list[int]:
        """The tokens of the text between two special tokens, or the prompt's ends."""
        if before is not None and self._special[before].rstrip:
            run = run.lstrip()
        if after is not None and self._special[after].lstrip:
            run = run.rstrip()
        encode = self.plain if _QUOTED in run else self._encode
        run = run.replace(_QUOTED, "")
        if before is None or self._begins_anew_after(before):
            return encode(run)
        return _without_beginning(encode, run)

    def _begins_anew_after(self, special: int) -> bool:
        return self._encode(self._special[special].content + "x") == [special, *self._encode("x")]

    def _special_pattern(self, text: str) -> str:
        """Only of those in `text`, since a pattern of thousands is slow."""
        present = sorted((name for name in self._ids if name in text), key=len, reverse=True)
        return "|".join(map(re.escape, present))

    def _encode(self, text: str, *, as_text: bool = False) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=as_text, verbose=False
        )
        return tokens


def _without_beginning(encode: Callable[[str], list[int]], text: str) -> list[int]:
    for lead_in in _LEAD_INS:
        lead, tokens = encode(lead_in), encode(lead_in + text)
        if tokens[: len(lead)] == lead:
            return tokens[len(lead) :]
    return encode(text)
