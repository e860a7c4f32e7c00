"""Where Ollama keeps llama.cpp, and which user runs it."""

import os
import shutil
import sys
from pathlib import Path

from tightkv._users import User, user_named


def libraries(platform: str = sys.platform) -> Path:
    """The folder that Ollama itself would choose, by the place of its program."""
    if platform not in ("linux", "win32"):
        raise ValueError("name a folder: Ollama loads the plugin only on Linux and Windows")
    program = shutil.which("ollama")
    if program is None and platform == "win32":
        default = Path(os.getenv("LOCALAPPDATA", ""), "Programs", "Ollama", "ollama.exe")
        program = str(default) if default.is_absolute() and default.is_file() else None
    if program is None:
        raise ValueError(
            "no folder was named, and ollama is not on PATH; name the folder that holds "
            "llama.cpp's libraries"
        )
    beside = Path(program).resolve().parent
    folders = [beside.parent / "lib" / "ollama", beside / "lib" / "ollama"]
    for folder in folders if platform == "linux" else reversed(folders):
        if folder.is_dir():
            return folder
    raise ValueError(f"there is no lib/ollama near {program!r}; name the folder of its libraries")


def is_ollamas(folder: Path) -> bool:
    return folder.resolve().parts[-2:] == ("lib", "ollama")


def service_user(folder: Path) -> User | None:
    """Ollama's installer makes one, and only root can act for it."""
    if sys.platform == "linux" and os.geteuid() == 0 and is_ollamas(folder):
        return user_named("ollama")
    return None
