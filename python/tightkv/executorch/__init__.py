"""tightkv inside ExecuTorch's Llama model. Needs `pip install tightkv[executorch]`."""

from importlib.util import find_spec

if find_spec("executorch") is None:
    raise ModuleNotFoundError(
        "tightkv.executorch needs ExecuTorch; run: pip install tightkv[executorch]",
        name="executorch",
    )

from executorch.examples.models.llama.source_transformation.custom_kv_cache import (
    QuantizedCacheType,
)

from tightkv.executorch import _ring_transformation  # noqa: F401
from tightkv.executorch._attention import replace_attention
from tightkv.executorch._caches import QuantizedKVCache, StaticQuantizedKVCache

__all__ = ["QuantizedCacheType", "QuantizedKVCache", "StaticQuantizedKVCache", "replace_attention"]
