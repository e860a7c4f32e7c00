"""What a model's name stands for, as far as that shows without importing torch."""

import re
from pathlib import Path

_ON_THE_HUB = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def names_gguf(name: str) -> bool:
    """Any file counts, since the other models are folders. `gguf_file` checks what it holds."""
    path = Path(name).expanduser()
    return path.is_file() or (path.suffix.lower() == ".gguf" and not path.is_dir())


def transformers_source(name: str) -> str:
    """What to pass to `from_pretrained`."""
    folder = Path(name).expanduser()
    if names_gguf(name):
        raise ValueError(
            f"the model {name} is a file, but a folder or a name on the Hugging Face hub is "
            "needed; for a GGUF file, use: tightkv run -- llama-cli -m FILE"
        )
    if not folder.exists() and _ON_THE_HUB.fullmatch(name):
        return name
    if not (folder / "config.json").is_file():
        raise ValueError(f"{name} is not a folder with a config.json; check the model's name")
    return str(folder)
