import pytest
import torch

from reference import normal
from tightkv import ops

FLOATS = [torch.float32, torch.float16, torch.bfloat16]


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("target", FLOATS)
def test_converts_by_value_between_all_types(isa, source, target):
    value = torch.tensor(normal(0, 2, 3, 4, 33)).to(source).transpose(1, 2)
    cache = torch.zeros(2, 9, 3, 33, dtype=target)
    expected = cache.clone()
    expected[:, 5:] = value
    ops.update_cache(value, cache, 5)
    assert torch.equal(cache, expected)


def test_nan_and_infinity_stay_what_they_are(isa):
    value = torch.tensor([0x7FFF, -1, 0x7C00], dtype=torch.int16).view(torch.half).view(1, 1, 1, 3)
    cache = torch.zeros(1, 1, 1, 3, dtype=torch.bfloat16)
    ops.update_cache(value, cache, 0)
    torch.testing.assert_close(cache, value.bfloat16(), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float32])
def test_indices_replace_start_pos_and_the_last_of_equal_ones_wins(dtype):
    value = torch.arange(1, 7).to(dtype).view(2, 3, 1, 1)
    cache = torch.zeros(2, 4, 1, 1, dtype=dtype)
    ops.update_cache(value, cache, 99, torch.tensor([[3, 0, 3], [1, 2, 0]]))
    assert cache.view(2, 4).tolist() == [[2, 0, 0, 3], [6, 4, 5, 0]]


def test_a_long_write_on_threads_reaches_every_row():
    value = torch.tensor(normal(0, 3, 300, 4, 64))
    cache = torch.zeros(3, 301, 4, 64, dtype=torch.bfloat16)
    ops.update_cache(value, cache, 1)
    assert torch.equal(cache[:, 1:], value.bfloat16())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"start_pos": -1}, "start_pos is -1"),
        ({"start_pos": 3}, "start_pos is 3 for 2 tokens"),
        ({"start_pos": 2**63 - 1}, "start_pos is 9223372036854775807"),
        ({"start_pos": 1.0}, "pass an integer"),
        ({"indices": [[0, 4]]}, r"indices\[0, 1\] is 4"),
        ({"indices": [[0, -1]]}, r"indices\[0, 1\] is -1"),
        ({"indices": [0, 1]}, "indices has 1 axes"),
        ({"value": torch.ones(2, 2, 3, 8)}, "value has shape"),
        ({"value": torch.ones(1, 1, 2, 3, 8)}, "at most four axes"),
        ({"value": torch.ones(1, 2, 3, 8, dtype=torch.int8)}, "value has dtype int8"),
        (
            {"value": torch.tensor([1, 7e4]).view(1, 2, 1, 1).expand(1, 2, 3, 8)},
            "overflows float16",
        ),
        ({"cache": torch.zeros(1, 1, 3, 8).expand(1, 4, 3, 8)}, "not broadcast"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(change, message):
    cache = torch.zeros(1, 4, 3, 8, dtype=torch.half)
    arguments = {"value": torch.ones(1, 2, 3, 8), "cache": cache, "start_pos": 0, **change}
    with pytest.raises((ValueError, TypeError), match=message):
        ops.update_cache(**arguments)
    assert not arguments["cache"].any()


def test_a_value_inside_the_cache_is_refused():
    cache = torch.ones(1, 4, 3, 8)
    with pytest.raises(ValueError, match="pass a copy"):
        ops.update_cache(cache[:, :2], cache, 1)
