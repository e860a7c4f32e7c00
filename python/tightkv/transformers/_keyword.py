"""The keyword that passes a cache to a model, which newer releases of Transformers renamed."""

import inspect
from collections.abc import Mapping
from typing import Any

from transformers import Cache, LlamaModel

_OLD, _NEW = "past_key_values", "cache"
_CURRENT = _NEW if _NEW in inspect.signature(LlamaModel.forward).parameters else _OLD


def passing(cache: Cache) -> dict[str, Any]:
    """For `model(ids, **passing(cache))`, with no deprecation warning in any release."""
    return {_CURRENT: cache}


def keyword_in(arguments: Mapping[str, Any]) -> str:
    """The name that a call used."""
    return _NEW if _NEW in arguments else _OLD
