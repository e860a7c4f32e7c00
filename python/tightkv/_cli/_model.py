"""Loads the model that a command names."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)


def load_model(name: str, dtype: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """`name` is a folder, or else a name on the hub."""
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    with _source_of(name) as source:
        model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    # With no tokenizer files, Transformers makes an empty tokenizer instead of failing.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError(f"the model {name} has no tokenizer; save one in the same folder")
    return model, tokenizer


def load_config(name: str) -> PreTrainedConfig:
    with _source_of(name) as source:
        config: PreTrainedConfig = AutoConfig.from_pretrained(source, trust_remote_code=False)
    return config


@contextmanager
def _source_of(name: str) -> Iterator[str]:
    """What to pass to `from_pretrained`, whose failures become one line."""
    folder = Path(name).expanduser()
    is_path = folder.exists() or folder.is_absolute() or name.startswith(".")
    if is_path and not (folder / "config.json").is_file():
        raise ValueError(f"{name} is not a folder with a config.json; check the model's name")
    try:
        yield str(folder) if is_path else name
    except Exception as error:  # The hub client and each weight format have errors of their own.
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot load the model {name}; check its name ({reason})") from error
