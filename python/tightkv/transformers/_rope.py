"""Finds the RoPE that a layer's keys really turn by."""

from collections.abc import Iterator

import torch
from transformers import PreTrainedModel

import tightkv
from tightkv.transformers._lengths import rope_stage

# Of a pair of channels. Keys in bfloat16 are off by 0.01, and a wrong RoPE by about 1.
_TOLERANCE = 0.06


def find_rope(
    model: PreTrainedModel, keys: torch.Tensor, moved: torch.Tensor, distances: torch.Tensor
) -> tuple[tightkv.Rope | None, int]:
    """The RoPE that turns `keys` into `moved`, both [rows, heads, tokens, dim], if there is one.

    Each row has been moved by its distance. The number is how many of the last channels must be
    rolled to the front, where the core expects those that turn.
    """
    if rope_changes(model):
        return None, 0
    keys, moved = keys.double(), moved.double()
    errors = {
        (rope, roll): _error(rope, keys.roll(roll, -1), moved.roll(roll, -1), distances)
        for rope, roll in _candidates(model, keys.shape[-1])
    }
    best = min(errors, key=errors.__getitem__)
    return best if errors[best] < _TOLERANCE else (None, 0)


def rope_changes(model: PreTrainedModel) -> str | None:
    """The type of the model's RoPE, if its frequencies depend on length so that no `Rope` fits."""
    if not rope_stage(model.config, 2**31):
        return None
    return "longrope" if rope_stage(model.config, 2**31) < 2**31 else "dynamic"


def _candidates(model: PreTrainedModel, dim: int) -> Iterator[tuple[tightkv.Rope, int]]:
    # The model's buffers, not its config: `model.to(dtype)` rounds the frequencies in use.
    tables = dict.fromkeys(
        tuple(buffer.float().tolist())
        for name, buffer in model.named_buffers()
        if name.endswith("inv_freq") and buffer.ndim == 1 and 2 * len(buffer) <= dim
    )
    for table in tables:
        for roll in dict.fromkeys([0, 2 * len(table) % dim]):
            for interleaved in (False, True):
                for sign in (1, -1):
                    yield tightkv.Rope([sign * each for each in table], interleaved), roll
    yield tightkv.Rope.none(), 0


def _error(
    rope: tightkv.Rope, keys: torch.Tensor, moved: torch.Tensor, distances: torch.Tensor
) -> float:
    """The largest of any pair of channels, so that loud ones that hardly turn hide nothing."""
    count = len(rope.inv_freq)
    pairs = torch.arange(count)
    first, second = (2 * pairs, 2 * pairs + 1) if rope.interleaved else (pairs, pairs + count)
    angles = distances.view(-1, 1, 1, 1) * torch.tensor(rope.inv_freq, dtype=torch.float64)
    turned = torch.complex(keys[..., first], keys[..., second]) * torch.exp(1j * angles)
    expected = torch.cat([turned, keys[..., 2 * count :]], -1)
    found = torch.cat(
        [torch.complex(moved[..., first], moved[..., second]), moved[..., 2 * count :]], -1
    )
    error, size = (x.abs().square().sum((0, 1, 2)).sqrt() for x in (found - expected, expected))
    return float((error / size.clamp_min(1e-30)).max())
