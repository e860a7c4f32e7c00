"""The keywords that a question's `generate` is called with."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from transformers import GenerationConfig
from transformers.generation.streamers import BaseStreamer

MAX_NEW_TOKENS = 256

_SAMPLING = {"temperature", "top_k", "top_p", "min_p", "typical_p"}

# An answer is one string that follows the prompt, whatever the checkpoint's settings say.
_FIXED = {"num_return_sequences": 1, "return_dict_in_generate": False, "token_healing": False}

# These say how to cache, and make no difference to the answer.
_OUR_CACHE = {"use_cache": True, "cache_implementation": None, "prefill_chunk_size": None}


def generate_keywords(
    max_new_tokens: int | None, options: Mapping[str, Any], prompt_length: int, room: int | None
) -> dict[str, Any]:
    """Greedy unless `options` say otherwise. The answer gets at most `room` tokens."""
    given = dict(options)
    config = given.pop("generation_config", None)
    if config is not None:
        given = _settings(config) | given
    for name, value in _FIXED.items():
        if given.get(name) not in (None, value):
            raise ValueError(
                f"{name} is {given[name]!r}, but an answer is one string that follows the prompt; "
                "leave it out, or call generate() yourself with a TightCache"
            )

    max_length, configured = given.pop("max_length", None), given.pop("max_new_tokens", None)
    if max_new_tokens in (MAX_NEW_TOKENS, None) and (configured or max_length):
        max_new_tokens = configured or max_length - prompt_length
    if max_new_tokens is not None and operator.index(max_new_tokens) < 1:
        raise ValueError(
            f"the answer may take {max_new_tokens} tokens, expected 1 or more; raise "
            "max_new_tokens, or max_length, which counts the document too"
        )
    if room is not None:
        max_new_tokens = min(max_new_tokens or room, room)

    greedy: dict[str, Any] = {"num_beams": 1}
    if not _SAMPLING & given.keys():
        greedy["do_sample"] = False
    chosen = greedy | given if config is None else given
    return chosen | _FIXED | _OUR_CACHE | {"max_new_tokens": max_new_tokens}


def _settings(config: GenerationConfig) -> dict[str, Any]:
    """As keywords, since `generate` warns when it gets both."""
    known = vars(GenerationConfig()).keys() - {"transformers_version"}
    return {
        name: value
        for name, value in vars(config).items()
        if name in known and not name.startswith("_") and value is not None
    }


class WithoutDocument(BaseStreamer):
    """Passes tokens on to a streamer, less the first `length` of the prompt."""

    def __init__(self, streamer: BaseStreamer, length: int) -> None:
        self._streamer = streamer
        self._length = length

    def put(self, value: torch.Tensor) -> None:
        length, self._length = self._length, 0
        self._streamer.put(value[..., length:])

    def end(self) -> None:
        self._streamer.end()
