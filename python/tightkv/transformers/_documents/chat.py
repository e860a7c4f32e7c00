"""How a document and questions about it become one prompt, cut where the document ends."""

from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from tightkv.transformers._documents.prompt_encoder import PromptEncoder
from tightkv.transformers._tokens import common_length

# A question and its answer.
Turn = tuple[str, str]

_END_OF_DOCUMENT = "\ud801"  # No valid text has a lone surrogate.
_ANY_TEXT = "TIGHTKV_TEXT"

# Characters tokenized at a time to see that a text is far too long. Each takes about 300 bytes.
_SAMPLE = 1 << 16


@dataclass(frozen=True)
class Opening:
    """A prompt up to its document's end."""

    text: str
    tokens: list[int]
    settled: list[int]  # Without the last ones, if they join what follows, as "." may "\n\n".


class ChatFormat:
    """The tokenizer's chat template around a document, a blank line and a question."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, system: str | None = None) -> None:
        self.system = system
        self._tokenizer = tokenizer
        self._encoder = PromptEncoder(tokenizer)
        before, after = self._render(_ANY_TEXT, _ANY_TEXT)
        if _ANY_TEXT not in before or _ANY_TEXT not in after:
            raise ValueError(
                "the tokenizer's chat template drops or alters the user's message; "
                "set tokenizer.chat_template to another, or to None"
            )
        if system is not None and self._encoder.quote(system).strip() not in before + after:
            raise ValueError(
                "the tokenizer's chat template drops or alters a system prompt; "
                "leave out system, and put it at the start of the text"
            )

    def opening(self, text: str, limit: int | None = None) -> Opening:
        """Refuses a text that leaves no room for an answer within `limit` tokens."""
        if limit is not None:
            self._refuse_far_too_long(text, limit)
        opening = self.tokenized(self._render(text, _ANY_TEXT)[0])
        if limit is not None and len(opening.tokens) + len(self.question("")) >= limit:
            raise _too_long(f"{len(opening.tokens):,}", limit)
        return opening

    def tokenized(self, opening_text: str) -> Opening:
        alone = self._encoder.encode(opening_text)
        followed = self._encoder.encode(opening_text + self._render(_ANY_TEXT, _ANY_TEXT)[1])
        return Opening(opening_text, alone, alone[: common_length(alone, followed)])

    def prompt(self, opening: Opening, question: str, turns: Sequence[Turn] = ()) -> list[int]:
        """Up to the answer's first token. The opening stays, even if the template dates it."""
        return self._encoder.encode(opening.text + self._render(_ANY_TEXT, question, turns)[1])

    def document(self, text: str) -> list[int]:
        return self.opening(text).tokens

    def question(self, text: str, turns: Sequence[Turn] = ()) -> list[int]:
        """What follows a document of which only the tokens are known, up to the answer."""
        return self._encoder.following(self._render(_ANY_TEXT, text, turns)[1])

    def plain(self, text: str) -> list[int]:
        return self._encoder.plain(text)

    def _refuse_far_too_long(self, text: str, limit: int) -> None:
        tokens = 0
        for done in range(_SAMPLE, len(text), _SAMPLE):
            tokens += len(self.plain(text[done - _SAMPLE : done]))
            if tokens > 2 * limit:
                estimate = float(f"{tokens / done * len(text):.2g}")
                raise _too_long(f"about {estimate:,.0f}", limit)

    def _render(self, document: str, question: str, turns: Sequence[Turn] = ()) -> tuple[str, str]:
        """The prompt up to the document's end, and the rest."""
        quote = self._encoder.quote
        said = [quote(text) for turn in turns for text in turn] + [quote(question)]
        system = None if self.system is None else quote(self.system)
        write = self._templated if self._tokenizer.chat_template else self._untemplated
        prompt = write(system, quote(document) + _END_OF_DOCUMENT, said)
        before, _, after = prompt.partition(_END_OF_DOCUMENT)
        return before, after.replace(_END_OF_DOCUMENT, "")

    def _templated(self, system: str | None, document: str, said: list[str]) -> str:
        messages = [] if system is None else [{"role": "system", "content": system}]
        for index, text in enumerate([f"{document}\n\n{said[0]}", *said[1:]]):
            messages.append({"role": "assistant" if index % 2 else "user", "content": text})
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=True
                )
            )
        except TemplateError as error:
            remedy = (
                "set tokenizer.chat_template to another, or to None"
                if system is None
                else "leave out system, and put it at the start of the text"
            )
            raise ValueError(
                f"the tokenizer's chat template refuses the messages ({error}); {remedy}"
            ) from None

    def _untemplated(self, system: str | None, document: str, said: list[str]) -> str:
        parts = [
            self._tokenizer.bos_token or "",
            "" if system is None else f"{system}\n\n",
            document,
        ]
        for index, text in enumerate(said):
            parts.append(f" {text.strip()}" if index % 2 else f"\n\nQuestion: {text}\nAnswer:")
        return "".join(parts)


def check_text(name: str, text: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{name} is a {type(text).__name__}, expected a str")
    if not text or text.isspace():
        raise ValueError(f"{name} is empty, expected some words")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(
            f"{name} has {text[error.start]!a} at {error.start:,}, which is no character; "
            "decode it with the encoding that it was written in"
        ) from None


def _too_long(tokens: str, limit: int) -> ValueError:
    return ValueError(
        f"the text takes {tokens} tokens, but the model reads at most {limit:,}, question and "
        "answer included; shorten it or use another model"
    )
