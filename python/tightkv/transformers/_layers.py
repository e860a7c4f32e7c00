"""The per-layer objects that Transformers expects a cache to be made of."""

import weakref
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from transformers import DynamicCache, PreTrainedConfig, cache_utils
from transformers.cache_utils import CacheLayerMixin, LinearAttentionLayer

# The tensors of the recurrent layers, [rows, ...], named as in "3.conv.0". They are never changed.
RecurrentState = Mapping[str, torch.Tensor]

# For each layer of the model: whether it may attend, and its number of recurrent states.
LayerKinds = list[tuple[bool, int]]

_ATTENDS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_HYBRIDS = (
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)


class Keeper(Protocol):
    """Whoever holds the tokens on the layers' behalf."""

    @property
    def seen(self) -> int: ...

    def stage(self, index: int, keys: torch.Tensor, values: torch.Tensor) -> None: ...

    def mask_sizes(self, query_length: int) -> tuple[int, int]: ...

    def dense(self, index: int) -> tuple[torch.Tensor, torch.Tensor] | tuple[None, None]: ...


class _Decoded:
    """A layer's `keys` or `values`."""

    def __init__(self, side: int) -> None:
        self._side = side

    def __get__(self, layer: "TightLayer | None", owner: type) -> torch.Tensor | None:
        return None if layer is None else layer._keeper.dense(layer._index)[self._side]

    def __set__(self, layer: "TightLayer", tensor: torch.Tensor | None) -> None:
        if tensor is not None:
            raise AttributeError(
                "a TightCache's keys and values cannot be assigned; call crop(), remove() or "
                "evict(), or convert it with DynamicCache(cache)"
            )


class TightLayer(CacheLayerMixin):
    """Holds nothing itself, and returns only the new tokens: attention finds the rest."""

    is_croppable = True
    supports_early_init = False
    keys: Any = _Decoded(0)
    values: Any = _Decoded(1)

    def __init__(self, keeper: Keeper, index: int) -> None:
        CacheLayerMixin.__init__(self)
        self._keeper: Keeper = weakref.proxy(keeper)  # A cycle would delay freeing pages.
        self._index = index

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        """Pages are taken as tokens arrive, so there is nothing to allocate."""

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self._keeper.stage(self._index, key_states, value_states)
        return key_states, value_states

    def get_seq_length(self) -> int:
        return self._keeper.seen

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._keeper.mask_sizes(query_length)

    def get_max_length(self) -> int:
        return -1


class RecurrentLayer(LinearAttentionLayer):
    """Transformers' own, except that the keeper counts its tokens and takes them back."""

    is_croppable = True

    def __init__(self, keeper: Keeper, states: int) -> None:
        LinearAttentionLayer.__init__(self, number_of_states=states)
        self._keeper: Keeper = weakref.proxy(keeper)

    def get_seq_length(self) -> int:
        return self._keeper.seen


class HybridLayer(TightLayer, RecurrentLayer):
    """Attention and a recurrent state, side by side."""

    lazy_initialization = LinearAttentionLayer.lazy_initialization  # type: ignore[assignment]

    def __init__(self, keeper: Keeper, index: int, states: int) -> None:
        TightLayer.__init__(self, keeper, index)
        RecurrentLayer.__init__(self, keeper, states)


def layer_kinds(config: PreTrainedConfig) -> LayerKinds:
    """From the layers of the stock cache. One of an unknown kind is a `NotImplementedError`."""
    kinds = []
    for index, layer in enumerate(DynamicCache(config=config).layers):
        kind = type(layer)
        if (
            kind not in (*_ATTENDS, *_HYBRIDS, LinearAttentionLayer)
            and kind.__name__ != "DummyLayer"
        ):
            raise NotImplementedError(
                f"layer {index} needs a {kind.__name__}, which holds more than keys and values"
            )
        kinds.append((kind is not LinearAttentionLayer, getattr(layer, "number_of_states", 0)))
    return kinds


def make_layers(keeper: Keeper, kinds: LayerKinds, state: RecurrentState) -> list[Any]:
    """The recurrent ones work on a copy of `state`."""
    layers: list[Any] = []
    for index, (attends, states) in enumerate(kinds):
        if attends:
            layers.append(
                HybridLayer(keeper, index, states) if states else TightLayer(keeper, index)
            )
        else:
            layers.append(RecurrentLayer(keeper, states))
    for name, tensor in state.items():
        layer, part, number = name.split(".")
        getattr(layers[int(layer)], f"update_{part}_state")(tensor, int(number))
    return layers


def recurrent_state(layers: list[Any]) -> RecurrentState:
    """What the layers hold, which must not be used again."""
    return {
        f"{index}.{part}.{number}": tensor.detach()
        for index, layer in enumerate(layers)
        if isinstance(layer, LinearAttentionLayer)
        for part in ("conv", "recurrent")
        for number, tensor in getattr(layer, f"{part}_states").items()
        if tensor is not None
    }
