"""Context: a document that is read once, compressed, and then asked any number of questions."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.generation.streamers import BaseStreamer

import tightkv
from tightkv._core import DEFAULT_POLICY, DEFAULT_RECENT
from tightkv._snapshot_settings import saved_keywords
from tightkv.transformers._batch import batch_of
from tightkv.transformers._cache import TightCache, warn_if_nothing_can_be_evicted
from tightkv.transformers._documents.answering import (
    MAX_NEW_TOKENS,
    WithoutDocument,
    generate_keywords,
)
from tightkv.transformers._documents.chat import ChatFormat, Opening, Turn, check_text
from tightkv.transformers._documents.context_file import Notes, save_context, saved_notes
from tightkv.transformers._documents.kvzip import kvzip_scores
from tightkv.transformers._documents.replaying import replaying_policy
from tightkv.transformers._documents.stored import older_entry, salt_of
from tightkv.transformers._keyword import passing
from tightkv.transformers._lengths import (
    forget_longest_prompt,
    length_limit,
    rope_stage,
)
from tightkv.transformers._model import plain_model
from tightkv.transformers._policies import check_keep, safe_keep
from tightkv.transformers._prefill import Progress
from tightkv.transformers._probe import layout_of
from tightkv.transformers._reuse import read
from tightkv.transformers._store import ModelStore, StoreArgument, given_options
from tightkv.transformers._tokens import common_length, ids_of


class Context:
    """Reads `text` into a `TightCache`, and keeps the fraction `keep` of it. No question is seen.

    `options` are `TightCache`'s. Given `keep` or `budget`, the policy defaults to "far_echo". With
    `keep` it may also be "kvzip", which reads the text twice.
    A text too short to gain from `keep` stays whole. `system` is the system prompt.
    `progress` is called with the tokens done so far and their total.

    With a `store`, only what it lacks is read. An evicted context is stored whole.
    """

    cache: TightCache
    _chat: ChatFormat
    _limit: int | None

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        text: str,
        *,
        system: str | None = None,
        keep: float | None = None,
        progress: Progress | None = None,
        store: StoreArgument = None,
        **options: Any,
    ) -> None:
        check_text("text", text)
        if system is not None:
            check_text("system", system)
        if keep is not None:
            check_keep(keep)
        model, options = plain_model(model), given_options(options, store)
        asked, own_store = options.get("policy"), not isinstance(store, ModelStore)
        if replaying := replaying_policy(asked, keep, options.get("budget")):
            options["policy"] = replaying.first_reading if own_store else None
        elif asked is None and own_store and (keep or options.get("budget")):
            options["policy"] = DEFAULT_POLICY  # By name, it brings summaries.

        self._set_up(model, tokenizer, system, TightCache(model, store=store, **options), options)
        opening = self._chat.opening(text, self._limit)
        self._opening: Opening | None = opening
        # Stores know a text by all of its tokens, but a recurrent layer cannot take one back.
        tokens = opening.settled if layout_of(model).recurrent_shapes else opening.tokens
        keep = safe_keep(keep, len(tokens), options.get("recent", DEFAULT_RECENT))
        replaying = replaying if keep else None
        readings = 2 if replaying else 1

        def compress() -> None:
            if replaying:
                scores = kvzip_scores(
                    model, self._chat, self.cache, _reading(progress, 1, readings)
                )
                self.cache.sequences[0].evict(keep or 1, share=replaying.share, scores=scores)
                warn_if_nothing_can_be_evicted(batch_of(self.cache))
            else:
                self.cache.evict(keep or 1)

        salt = salt_of(model, len(tokens), keep or 1, replaying)
        forget_longest_prompt(model, len(tokens))
        if store is not None and own_store:
            older = older_entry(model, store, options, asked, tokens, salt)
            if older is not None:
                self.cache = older
                return
        first_reading = _reading(progress, 0, readings)
        read(model, self.cache, tokens, first_reading, compress if keep else None, salt)

    @classmethod
    def load(
        cls,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        path: str | os.PathLike[str],
        **options: Any,
    ) -> "Context":
        """The context that was saved, with its settings. Another model raises `SnapshotError`."""
        model = plain_model(model)
        cache = TightCache.load(model, path, **options)
        if cache.batch_size != 1:
            raise tightkv.SnapshotError(
                f"{path} holds {len(cache.sequences)} rows, but a context has one; "
                "use TightCache.load()"
            )
        notes = saved_notes(path)
        context = cls.__new__(cls)
        context._set_up(model, tokenizer, notes.system, cache, saved_keywords(path))
        context._opening = None if notes.opening is None else context._chat.tokenized(notes.opening)
        return context

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a snapshot for `Context.load`, with the text and the system prompt."""
        opening = None if self._opening is None else self._opening.text
        save_context(self.cache, Notes(opening, self._chat.system), path)

    def ask(
        self,
        question: str,
        max_new_tokens: int | None = MAX_NEW_TOKENS,
        streamer: BaseStreamer | None = None,
        **options: Any,
    ) -> str:
        """The model's answer. The context stays as it was, so questions are independent.

        `options` are `generate`'s, and without them the answer is greedy. It also ends at the
        model's last position. As with `generate`, a streamer is given the prompt first, which
        here is the question without the document.
        """
        prompt = self._prompt(question)
        keywords = self._keywords(prompt, max_new_tokens, streamer, options)
        return self._answer(prompt, self._fork_for(prompt), keywords)

    def stats(self) -> tightkv.Stats:
        """The memory of its `TightCache`, which is the attribute `cache`."""
        return self.cache.stats()

    def _set_up(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        system: str | None,
        cache: TightCache,
        options: dict[str, Any],
    ) -> None:
        self.cache = cache
        self._model = model
        self._tokenizer = tokenizer
        self._chat = ChatFormat(tokenizer, system)
        self._limit = None if options.get("shift_sinks") else length_limit(model.config)

    def _prompt(self, question: str, turns: Sequence[Turn] = ()) -> list[int]:
        check_text("question", question)
        seen = tokens_seen(self.cache)
        if self._opening is not None and seen in (self._opening.tokens, self._opening.settled):
            return self._chat.prompt(self._opening, question, turns)
        # The file that was loaded had no text, or the caller has changed `cache`.
        return seen + self._chat.question(question, turns)

    def _room(self, prompt: list[int]) -> int | None:
        return None if self._limit is None else self._limit - len(prompt)

    def _keywords(
        self,
        prompt: list[int],
        max_new_tokens: int | None,
        streamer: BaseStreamer | None,
        options: Mapping[str, Any],
        parts: str = "the text and the question",
    ) -> dict[str, Any]:
        room = self._room(prompt)
        if room is not None and room < 1:
            raise ValueError(
                f"{parts} take {len(prompt):,} tokens, but the model reads at most "
                f"{self._limit:,}, answer included; shorten one of them"
            )
        if streamer is not None:
            streamer = WithoutDocument(streamer, self.cache.get_seq_length())
        keywords = generate_keywords(max_new_tokens, options, len(prompt), room)
        return {"tokenizer": self._tokenizer, "streamer": streamer} | keywords

    def _share_keys(self, length: int, other_length: int) -> bool:
        config = self._model.config
        return rope_stage(config, length) == rope_stage(config, other_length)

    def _fork_for(self, prompt: list[int]) -> TightCache:
        """A cache with as much of the prompt as the document's gives."""
        cache, seen = self.cache.fork(), tokens_seen(self.cache)
        if not self._share_keys(len(seen), len(prompt)):
            cache.reset()
        elif retokenized := len(seen) - common_length(seen, prompt):
            cache.crop(-retokenized)
        return cache

    def _answer(self, prompt: list[int], cache: TightCache, keywords: dict[str, Any]) -> str:
        """Uses up `cache`. `generate` gets the whole prompt, since its penalties look at it."""
        ids = torch.tensor([prompt])
        try:
            if not cache.get_seq_length():
                forget_longest_prompt(self._model, len(prompt))
            with batch_of(cache).calling(uses_store=False):  # Answers are not worth its room.
                output = self._model.generate(  # type: ignore[operator]
                    ids, attention_mask=torch.ones_like(ids), **passing(cache), **keywords
                )
        finally:
            cache.reset()
        return str(self._tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True))


def tokens_seen(cache: TightCache) -> list[int]:
    """Evicted ones too. One whose id is unknown, having come as an embedding, counts as 0."""
    tokens: list[int] = ids_of(batch_of(cache).rows.history).ravel().tolist()
    return tokens


def _reading(progress: Progress | None, index: int, readings: int) -> Progress | None:
    """Reports one of several readings of the text as a part of the whole."""
    if progress is None:
        return None
    return lambda done, total: progress(index * total + done, readings * total)
