"""How a document and a question about it become one prompt, cut where the document ends."""

from transformers import PreTrainedTokenizerBase

_DOCUMENT, _QUESTION = "TIGHTKV_DOCUMENT", "TIGHTKV_QUESTION"


class ChatFormat:
    """The tokenizer's chat template around a document, a blank line and a question."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        before_document, _, rest = _template(tokenizer).partition(_DOCUMENT)
        before_question, found, before_answer = rest.partition(_QUESTION)
        if not found:
            raise ValueError(
                "the tokenizer's chat template drops or alters the user's message; "
                "set tokenizer.chat_template to another, or to None"
            )
        self._before_document = self._markup(before_document)
        self._before_question = before_question
        self._before_answer = self._markup(before_answer)

    def document(self, text: str) -> list[int]:
        return self._before_document + self.plain(text)

    def question(self, text: str) -> list[int]:
        """What follows the document, up to the answer's first token."""
        return self.plain(self._before_question + text) + self._before_answer

    def plain(self, text: str) -> list[int]:
        """Text that spells a special token stays text, so a document cannot end its own turn."""
        return self._encode(text, split_special_tokens=True)

    def _markup(self, text: str) -> list[int]:
        return self._encode(text, split_special_tokens=False)

    def _encode(self, text: str, *, split_special_tokens: bool) -> list[int]:
        tokens: list[int] = self._tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=split_special_tokens, verbose=False
        )
        return tokens


def _template(tokenizer: PreTrainedTokenizerBase) -> str:
    if not tokenizer.chat_template:
        return f"{tokenizer.bos_token or ''}{_DOCUMENT}\n\nQuestion: {_QUESTION}\nAnswer:"
    message = {"role": "user", "content": f"{_DOCUMENT}\n\n{_QUESTION}"}
    return str(tokenizer.apply_chat_template([message], tokenize=False, add_generation_prompt=True))
