"""Checks the path of a model. The Makefile runs this file by itself, before it builds anything."""

import os
import sys
from pathlib import Path


def gguf_file(name: str) -> Path:
    path = Path(os.path.expanduser(name))
    remedy = "name a .gguf file, such as llama.cpp's convert_hf_to_gguf.py writes"
    try:
        with path.open("rb") as file:
            magic = file.read(4)
    except OSError as error:
        raise ValueError(f"cannot read the model {name!r}: {error.strerror}; {remedy}") from None
    if magic != b"GGUF":
        raise ValueError(f"the model {name!r} is not in the GGUF format; {remedy}")
    return path


if __name__ == "__main__":
    try:
        gguf_file(sys.argv[1])
    except ValueError as error:
        sys.exit(str(error))
