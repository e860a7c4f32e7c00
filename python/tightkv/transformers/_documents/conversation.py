"""Conversation: questions about a Context that see the earlier answers."""

from typing import Any

from transformers.generation.streamers import BaseStreamer

from tightkv.transformers._cache import TightCache
from tightkv.transformers._documents.answering import MAX_NEW_TOKENS
from tightkv.transformers._documents.chat import Turn
from tightkv.transformers._documents.context import Context, tokens_seen
from tightkv.transformers._prefill import prefill


class Conversation:
    """Questions about a `Context` that see the earlier answers. The context stays as it was.

    `turns` lists each question with its answer, and may be edited.
    """

    def __init__(self, context: Context) -> None:
        if not isinstance(context, Context):
            raise TypeError(
                f"context is a {type(context).__name__}; pass Context(model, tokenizer, text)"
            )
        self.turns: list[Turn] = []
        self._context = context
        self._earlier: TightCache | None = None  # The last prompt, up to its question's end.

    def ask(
        self,
        question: str,
        max_new_tokens: int | None = MAX_NEW_TOKENS,
        streamer: BaseStreamer | None = None,
        **options: Any,
    ) -> str:
        """As `Context.ask`, and adds to `turns`, unless it fails or is interrupted."""
        context, prompt = self._context, self._prompt(question)
        parts = "the text, the earlier turns and the question"
        keywords = context._keywords(prompt, max_new_tokens, streamer, options, parts)
        cache = self._fork_for(prompt)
        # A template may write an answer's start otherwise once it is past, and an answer may be
        # tokenized otherwise, so the next turn reads both again. Nothing is ever taken back.
        settled = len(prompt) - len(context._chat.question(""))
        if context._share_keys(settled, len(prompt)):
            prefill(context._model, cache, prompt[cache.get_seq_length() : settled])
            self._earlier = cache.fork()
        answer = context._answer(prompt, cache, keywords)
        self.turns.append((question, answer))
        return answer

    def room(self, question: str) -> int | None:
        """The tokens that the model has left for this question's answer; None without a limit."""
        return self._context._room(self._prompt(question))

    def _prompt(self, question: str) -> list[int]:
        for index, turn in enumerate(self.turns):
            if not isinstance(turn, tuple | list) or [type(text) for text in turn] != [str, str]:
                raise TypeError(
                    f"turns[{index}] is {turn!r:.80}, expected a (question, answer) pair of strings"
                )
        return self._context._prompt(question, self.turns)

    def _fork_for(self, prompt: list[int]) -> TightCache:
        if self._earlier is not None:
            seen = tokens_seen(self._earlier)
            if prompt[:-1][: len(seen)] == seen and self._context._share_keys(
                len(seen), len(prompt)
            ):
                return self._earlier.fork()
        return self._context._fork_for(prompt)
