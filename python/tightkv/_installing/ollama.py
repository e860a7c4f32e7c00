"""Where Ollama keeps llama.cpp, and which user runs it."""

import os
import shutil
import sys
from pathlib import Path

from tightkv._users import User, user_named


def libraries() -> Path:
    """The folder that Ollama itself would choose, by the place of its program.

    Windows has integrations/llama_cpp/install.cmd for this.
    """
    if sys.platform != "linux":
        raise ValueError("name a folder; Ollama cannot load the plugin on this system")
    program = shutil.which("ollama")
    if program is None:
        raise ValueError(
            "no folder was named, and ollama is not on PATH; name the folder that holds "
            "llama.cpp's libraries"
        )
    beside = Path(program).resolve().parent
    for folder in beside.parent / "lib/ollama", beside / "lib/ollama":
        if folder.is_dir():
            return folder
    raise ValueError(f"there is no lib/ollama near {program!r}; name the folder of its libraries")


def is_ollamas(folder: Path) -> bool:
    return folder.resolve().parts[-2:] == ("lib", "ollama")


def service_user(folder: Path) -> User | None:
    """Ollama's installer makes one, and only root can act for it."""
    if os.geteuid() == 0 and is_ollamas(folder):
        return user_named("ollama")
    return None
