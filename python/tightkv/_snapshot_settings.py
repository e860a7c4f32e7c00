"""The cache that a snapshot needs, for callers that have none yet."""

import json
import os
from typing import Any

from tightkv import _convert, _core
from tightkv._cache import Cache
from tightkv._options import Policy, Rope


def saved_keywords(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The keywords of the `Cache` that saved this snapshot."""
    text = _core.snapshot_settings(_convert.path("path", path))
    try:
        settings: dict[str, Any] = json.loads(text)
        if policy := settings["policy"]:
            parameters = policy.pop("parameters")
            settings["policy"] = Policy(**policy, **parameters)
        settings["rope"] = _rope(settings["rope"])
        Cache(**settings)
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise _core.SnapshotError(
            f"{path}: the snapshot has settings that this release cannot use ({error}); "
            "if it comes from a newer one, upgrade tightkv"
        ) from None
    return settings


def _rope(fields: Any) -> Any:
    if isinstance(fields, list):
        return [_rope(layer) for layer in fields]
    return None if fields is None else Rope(**fields)
