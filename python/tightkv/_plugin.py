"""Where the llama.cpp plugin is, and the variables that it reads."""

import sys
from pathlib import Path
from typing import Any

from tightkv import _convert
from tightkv._cache import Cache
from tightkv._core import DEFAULT_FORMAT

_LIBRARY = Path(__file__).resolve().with_name("libggml-tightkv.so")

# For each keyword of `Cache` that the plugin takes. An empty variable counts as unset.
VARIABLES = {
    "format": "TIGHTKV_FORMAT",
    "value_format": "TIGHTKV_VALUE_FORMAT",
    "recent": "TIGHTKV_RECENT",
}


def library() -> Path:
    if sys.platform != "linux":
        raise OSError(f"the llama.cpp plugin is for Linux, and this is {sys.platform}")
    if not _LIBRARY.is_file():
        raise FileNotFoundError(
            f"the llama.cpp plugin {str(_LIBRARY)!r} is missing; install tightkv again, "
            "or run `make build` in a checkout"
        )
    return _LIBRARY


def variables_for(
    format: str = DEFAULT_FORMAT, value_format: str | None = None, recent: int | None = None
) -> dict[str, str]:
    """A value for every variable. Raises what `Cache` would for the same settings."""
    settings: dict[str, Any] = {"format": _convert.text("format", format)}
    if value_format is not None:
        settings["value_format"] = _convert.text("value_format", value_format)
    if recent is not None:
        settings["recent"] = _convert.whole("recent", recent, 64)
    Cache(1, 1, 64, **settings)
    return {variable: str(settings.get(name, "")) for name, variable in VARIABLES.items()}
