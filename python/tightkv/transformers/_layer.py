"""The per-layer object that Transformers expects a cache to be made of."""

from typing import Any

import torch
from transformers.cache_utils import Cache, CacheLayerMixin

from tightkv.transformers._batch import Batch


class TightLayer(CacheLayerMixin):
    """Holds nothing itself: all layers share one `Batch`, whose sequences span the model."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, batch: Batch) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.batch = batch

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """Pages are taken as tokens arrive, so there is nothing to allocate."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.batch.stage(key_states, value_states)
        return key_states, value_states

    def get_seq_length(self) -> int:
        return self.batch.seen

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.batch.seen + query_length, 0

    def get_max_length(self) -> int:
        return -1


def find_batch(cache: object) -> Batch | None:
    """The state of a TightCache; None for any other cache, or none."""
    layers = getattr(cache, "layers", None)
    return layers[0].batch if layers and isinstance(layers[0], TightLayer) else None


def batch_of(tight_cache: Cache) -> Batch:
    batch = find_batch(tight_cache)
    assert batch is not None
    return batch
