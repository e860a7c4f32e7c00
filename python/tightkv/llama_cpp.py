"""Lets tightkv serve the KV cache of llama-cpp-python. For other programs, use `tightkv run`."""

import ctypes
import os
from pathlib import Path

from tightkv import _convert, _plugin
from tightkv._core import HOST_VARIABLES

__all__ = ["enable", "library_path"]


def enable(
    format: str | None = None,
    *,
    value_format: str | None = None,
    recent: int | None = None,
    working_set: float | None = None,
    store: str | os.PathLike[str] | None = None,
    store_size: int | str | None = None,
) -> None:
    """Serves every llama context made from now on, as by `llama_cpp.Llama(...)`.

    The settings are those of `tightkv.Cache`. They replace the `TIGHTKV_*` variables of this
    process. A later call changes them for later contexts; earlier ones keep theirs.

    Args:
        format: By default "int8", or what suits a quantized `type_k` and `type_v`.
        working_set: With a `store`, the pages outside it leave memory.
        store: A folder in which prompts are kept, so that no later context reads them again.
            Call this before the model is loaded, or its weights are hashed at every start.
        store_size: Its bound, in bytes or as in "20GB". By default, a share of the free disk.
    """
    given = {
        "format": None if format is None else _convert.text("format", format),
        "value_format": None
        if value_format is None
        else _convert.text("value_format", value_format),
        "recent": None if recent is None else str(_convert.whole("recent", recent, 64)),
        "working_set": None
        if working_set is None
        else repr(_convert.real("working_set", working_set)),
    }
    if store is not None:
        given["store"] = _convert.path("store", store)
    if store_size is not None:
        is_text = isinstance(store_size, str)
        given["store_size"] = str(
            store_size if is_text else _convert.whole("store_size", store_size, 64)
        )
    inherited = {v: os.getenv(v, "") for name, v in HOST_VARIABLES.items() if name not in given}
    variables = _plugin.variables_for(
        {n: text for n, text in given.items() if text is not None}, inherited
    )
    plugin = library_path()
    try:
        import llama_cpp
    except ModuleNotFoundError as error:
        if error.name == "llama_cpp":
            error.msg = "llama-cpp-python is not installed; run: pip install 'tightkv[llama-cpp]'"
        raise

    # The wheel holds several copies of libggml. A lookup through libllama finds the one it uses.
    load = llama_cpp.llama_cpp._lib["ggml_backend_load"]
    load.argtypes, load.restype = [ctypes.c_char_p], ctypes.c_void_p
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)  # The plugin sees now whether there is a store.
    if not load(os.fsencode(plugin)):
        for name in variables:
            del os.environ[name]
        os.environ.update(before)
        raise RuntimeError(
            f"llama-cpp-python {llama_cpp.__version__} did not take the plugin, for the reason on "
            "standard error; install a release that tightkv knows, such as 0.3.38"
        )


def library_path() -> Path:
    """`libggml-tightkv.so`, for `LD_PRELOAD`, `DYLD_INSERT_LIBRARIES` or `GGML_BACKEND_PATH`."""
    return _plugin.library()
