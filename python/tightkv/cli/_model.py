"""Loads the model that a command names."""

import sys
from pathlib import Path

import transformers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)


def load_model(name: str, dtype: str) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """`name` is a folder, or else a name on the hub."""
    folder = Path(name).expanduser()
    is_path = folder.exists() or folder.is_absolute() or name.startswith(".")
    if is_path and not (folder / "config.json").is_file():
        raise ValueError(f"{name} is not a folder with a config.json; check --model")
    source = str(folder) if is_path else name
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    try:
        model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype, trust_remote_code=False)
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # The hub client and each weight format have errors of their own.
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(f"cannot load the model {name}; check --model ({reason})") from error
    # With no tokenizer files, Transformers makes an empty tokenizer instead of failing.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError(f"the model {name} has no tokenizer; save one in the same folder")
    return model, tokenizer
