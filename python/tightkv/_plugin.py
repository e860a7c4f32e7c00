"""Where the llama.cpp plugin is, and the variables that it reads."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from tightkv._core import HOST_VARIABLES, check_option

_LIBRARY = Path(__file__).resolve().with_name("libggml-tightkv.so")


def library() -> Path:
    if sys.platform not in ("linux", "darwin"):
        raise OSError(f"this package has no llama.cpp plugin for {sys.platform}")
    if not _LIBRARY.is_file():
        raise FileNotFoundError(
            f"the llama.cpp plugin {str(_LIBRARY)!r} is missing; install tightkv again, "
            "or run `make build` in a checkout"
        )
    return _LIBRARY


def check(name: str, text: str, shown: str) -> str:
    """The text as the plugin would take it in any process, or ValueError."""
    if name == "store":
        return os.fsdecode(check_option(name, os.fsencode(text), shown))
    check_option(name, text.encode(errors="backslashreplace").replace(b"\0", b"\\0"), shown)
    return text


def variables_for(given: dict[str, str], environment: Mapping[str, str]) -> dict[str, str]:
    """Each variable's value: the option that is `given`, or else the one in the `environment`.

    An empty one counts as unset.
    """
    variables = {}
    for name, variable in HOST_VARIABLES.items():
        if name in given:
            variables[variable] = check(name, given[name], name)
        else:
            text = environment.get(variable, "")
            variables[variable] = text and check(name, text, variable)
    if "store_size" in given and not variables[HOST_VARIABLES["store"]]:
        raise ValueError("a size is given for the store, but no store; name its folder too")
    return variables
