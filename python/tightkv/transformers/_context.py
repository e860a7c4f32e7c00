"""Context: a document that is read once, compressed, and then asked any number of questions."""

import os
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.generation.streamers import BaseStreamer

import tightkv
from tightkv._snapshot_settings import saved_keywords
from tightkv.transformers._architectures import cache_options, check_supported, position_limit
from tightkv.transformers._cache import TightCache, check_keep
from tightkv.transformers._chat import ChatFormat
from tightkv.transformers._keyword import passing
from tightkv.transformers._prefill import Progress
from tightkv.transformers._replaying import eviction_salt, replaying_policy
from tightkv.transformers._reuse import read
from tightkv.transformers._store import StoreArgument, given_options


class Context:
    """Reads `text` into a `TightCache`, and keeps the fraction `keep` of it. No question is seen.

    `options` are `TightCache`'s. Given `keep` or `budget`, the policy defaults to "echo", or to
    "keydiff" for a model without fixed RoPE. With `keep` it may also be "kvzip", which reads the
    text twice. `progress` is called with the tokens done so far and their total.

    With a `store`, only what it lacks is read. An evicted context is stored whole.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        text: str,
        *,
        keep: float | None = None,
        progress: Progress | None = None,
        store: StoreArgument = None,
        **options: Any,
    ) -> None:
        _check_text("text", text)
        if keep is not None:
            check_keep(keep)
        options = given_options(options, store)
        replaying = replaying_policy(options.get("policy"))
        if replaying:
            replaying.check(keep, options.get("budget"))
            del options["policy"]
        elif options.get("policy") is None and (keep or options.get("budget")):
            options["policy"] = default_policy(model, options)

        self._set_up(model, tokenizer, TightCache(model, store=store, **options), options)

        tokens = self._chat.document(text)
        if self._limit is not None and len(tokens) + len(self._chat.question("")) >= self._limit:
            raise ValueError(
                f"the text takes {len(tokens):,} tokens, but the model reads at most "
                f"{self._limit:,}, question and answer included; shorten it or use another model"
            )
        readings = 2 if replaying else 1

        def compress() -> None:
            if replaying:
                scores = replaying.scores(
                    model, self._chat, self.cache, _reading(progress, 1, readings)
                )
                self.cache.sequences[0].evict(keep or 1, share=replaying.share, scores=scores)
            else:
                self.cache.evict(keep or 1)

        salt = eviction_salt(keep or 1, replaying)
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
        cache = TightCache.load(model, path, **options)
        if cache.batch_size != 1:
            raise tightkv.SnapshotError(
                f"{path} holds {len(cache.sequences)} rows, but a context has one; "
                "use TightCache.load()"
            )
        context = cls.__new__(cls)
        context._set_up(model, tokenizer, cache, saved_keywords(path))
        return context

    def save(self, path: str | os.PathLike[str]) -> None:
        self.cache.save(path)

    def ask(
        self, question: str, max_new_tokens: int = 256, streamer: BaseStreamer | None = None
    ) -> str:
        """The model's greedy answer. The context stays as it was, so questions are independent.

        The answer also ends at the model's last position. As with `generate`, a streamer is
        given the prompt first, which here is the question without the document.
        """
        _check_text("question", question)
        prompt = self._chat.question(question)
        length = self.cache.get_seq_length() + len(prompt)
        if self._limit is not None:
            if length >= self._limit:
                raise ValueError(
                    f"the text and the question take {length:,} tokens, but the model reads at "
                    f"most {self._limit:,}, answer included; shorten one of them"
                )
            max_new_tokens = min(max_new_tokens, self._limit - length)

        cache = self.cache.fork()
        try:
            output = self._model.generate(  # type: ignore[operator]
                torch.tensor([prompt]),
                attention_mask=torch.ones(1, length, dtype=torch.long),
                max_new_tokens=max_new_tokens,
                streamer=streamer,
                **passing(cache),
                **_GREEDY,
            )
        finally:
            cache.reset()
        return str(self._tokenizer.decode(output[0, len(prompt) :], skip_special_tokens=True))

    def stats(self) -> tightkv.Stats:
        return self.cache.stats()

    def _set_up(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        cache: TightCache,
        options: dict[str, Any],
    ) -> None:
        self.cache = cache
        self._model = model
        self._tokenizer = tokenizer
        self._chat = ChatFormat(tokenizer)
        self._limit = None if options.get("shift_sinks") else position_limit(model)


# These override whatever the checkpoint's generation config asks for.
_GREEDY = {"do_sample": False, "num_beams": 1, "use_cache": True, "cache_implementation": None}


def default_policy(model: PreTrainedModel, options: dict[str, Any]) -> str:
    """The best policy that needs no second pass over the text."""
    check_supported(model)
    return "keydiff" if cache_options(model, options)["rope"] is None else "echo"


def _check_text(name: str, text: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f"{name} is a {type(text).__name__}, expected a str")
    if not text.strip():
        raise ValueError(f"{name} is empty, expected some words")


def _reading(progress: Progress | None, index: int, readings: int) -> Progress | None:
    """Reports one of several readings of the text as a part of the whole."""
    if progress is None:
        return None
    return lambda done, total: progress(index * total + done, readings * total)
