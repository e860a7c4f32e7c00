"""Turns loosely typed arguments into what the extension takes, or says what is wrong with them."""

import operator
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray


def whole(name: str, value: Any, bits: int = 32) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is {value!r}; pass an integer") from None
    if number.bit_length() >= bits:
        raise ValueError(f"{name} is {number}, which is out of range; pass a smaller number")
    return number


def optional_whole(name: str, value: Any, bits: int = 32) -> int | None:
    return None if value is None else whole(name, value, bits)


def real(name: str, value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} is {value!r}; pass a number")
    return float(value)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} is {value!r}; pass a string")
    return value


def path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} is a {type(value).__name__}; pass a string or a pathlib.Path")
    result = os.fsdecode(value)
    if "\0" in result:
        raise ValueError(f"{name} holds a null character, which no file's name can; remove it")
    return result


def per_layer(name: str, value: Any, layers: int) -> list[Any]:
    """From one value, or a list with one for each layer."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        return [value] * layers
    if len(value) != layers:
        raise ValueError(
            f"{name} has {len(value)} values, but layers is {layers}; "
            "pass one value, or one for each layer"
        )
    return list(value)


def _vector(name: str, values: Any) -> NDArray[Any]:
    if hasattr(values, "detach"):  # A torch tensor. NumPy has no bfloat16, and wants no gradient.
        values = values.detach().cpu()
        values = (values.double() if values.is_floating_point() else values).numpy()
    elif isinstance(values, set | frozenset):
        values = list(values)
    array = np.asarray(values)
    if array.ndim != 1:
        raise ValueError(f"{name} has shape {array.shape}; pass a flat list or array")
    return array


def reals(name: str, values: Any, dtype: type[np.floating[Any]] = np.float32) -> NDArray[Any]:
    array = _vector(name, values)
    if not np.can_cast(array.dtype, np.float64):
        raise TypeError(f"{name} has dtype {array.dtype}; pass real numbers")
    return np.ascontiguousarray(array, dtype)


def positions(values: Any) -> NDArray[np.int64]:
    return integers("positions", values)


def integers(name: str, values: Any) -> NDArray[np.int64]:
    array = _vector(name, values)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} has dtype {array.dtype}; pass integers")
    return np.ascontiguousarray(array, np.int64)


def attention_options(
    scale: Any, softcap: Any, sink_logits: Any
) -> tuple[float | None, float | None, NDArray[np.float32] | None]:
    return (
        None if scale is None else real("scale", scale),
        None if softcap is None else real("softcap", softcap),
        None if sink_logits is None else reals("sink_logits", sink_logits),
    )


def attend_keywords(
    scale: Any, softcap: Any, sink_logits: Any, causal: Any, chunk: Any, threads: Any
) -> tuple[float | None, float | None, NDArray[np.float32] | None, bool, int | None, int | None]:
    return (
        *attention_options(scale, softcap, sink_logits),
        bool(causal),
        optional_whole("chunk", chunk, 64),
        optional_whole("threads", threads),
    )
