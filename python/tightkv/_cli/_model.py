"""Loads the model that a command names."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from tightkv._cli._model_name import transformers_source


def load_model(name: str, dtype: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """`name` is a folder, or else a name on the hub."""
    return load_weights(name, dtype), load_tokenizer(name)


def load_weights(name: str, dtype: str) -> PreTrainedModel:
    config = load_config(name)
    if dtype == "auto":
        dtype = _fastest_dtype(config)
    sees_images = type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto: Any = AutoModelForImageTextToText if sees_images else AutoModelForCausalLM
    with _source_of(name) as source:
        model: PreTrainedModel = auto.from_pretrained(source, dtype=dtype, trust_remote_code=False)
    return model


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    with _source_of(name) as source:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            source, trust_remote_code=False
        )
    # With no tokenizer files, Transformers makes an empty tokenizer instead of failing.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError(f"the model {name} has no tokenizer; save one in the same folder")
    return tokenizer


def load_config(name: str) -> PreTrainedConfig:
    with _source_of(name) as source:
        config: PreTrainedConfig = AutoConfig.from_pretrained(source, trust_remote_code=False)
    return config


def _fastest_dtype(config: PreTrainedConfig) -> str:
    """Of those that round no weight. Without its own instructions, bfloat16 is the slower."""
    native = torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if native and config.dtype == torch.bfloat16 else "float32"


@contextmanager
def _source_of(name: str) -> Iterator[str]:
    """What to pass to `from_pretrained`, whose failures become one line."""
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    source = transformers_source(name)
    try:
        yield source
    except Exception as error:  # The hub client and each weight format have errors of their own.
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot load the model {name}; check its name ({reason})") from error
