"""Sends one thread's attention elsewhere for a while, and leaves every other call as it was.

The usual way, a name in the model's configuration, would show in all threads and in stock calls.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import transformers
from transformers import AttentionInterface

Function = Callable[..., Any]


class _Thread(threading.local):
    attend: Function | None = None


_thread = _Thread()
_wrapping = threading.Lock()


def wrap_once(owner: type, method: str, wrapper: Function) -> None:
    """From now on, a call of the method is `wrapper(original, *args, **kwargs)`."""
    with _wrapping:
        original = getattr(owner, method, None)
        if original is None:
            raise RuntimeError(
                f"Transformers {transformers.__version__} has no {owner.__name__}.{method}, which "
                "TightCache needs; upgrade tightkv, or install an earlier Transformers"
            )
        if getattr(original, "tightkv_wrapper", None) is wrapper:
            return

        @wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        wrapped.tightkv_wrapper = wrapper  # type: ignore[attr-defined]
        setattr(owner, method, wrapped)


@contextmanager
def attending_with(attend: Function) -> Iterator[None]:
    """`attend` gets the stock function and the model's eager one, and then their arguments."""
    wrap_once(AttentionInterface, "get_interface", _get_interface)
    outer, _thread.attend = _thread.attend, attend
    try:
        yield
    finally:
        _thread.attend = outer


def _get_interface(original: Function, registry: Any, name: str, default: Function) -> Any:
    stock = original(registry, name, default)
    return stock if _thread.attend is None else partial(_thread.attend, stock, default)
