import ml_dtypes
import numpy as np
import pytest
import torch
import torch.ao.quantization.fx._decomposed

from reference import error, normal
from tightkv import ops


@pytest.mark.parametrize("dim", [1, 33, 128])
def test_per_token_codes_equal_those_of_the_operators_that_executorch_uses(isa, dim):
    x = torch.tensor(normal(0, 2, 300, 3, dim)).transpose(1, 2)
    x[0, 0, :4] = torch.stack(
        [x[0, 0, 0] * 0, x[0, 0, 1] * 1e-9, x[0, 0, 2].abs(), -x[0, 0, 3].abs()]
    )
    theirs = torch.ops.quantized_decomposed
    chosen = theirs.choose_qparams_per_token_asymmetric(x, torch.int8)
    expected = theirs.quantize_per_token(x, *chosen, -128, 127, torch.int8)
    codes, scales, zero_points = ops.quantize_int8(x)
    assert torch.equal(scales.double(), chosen[0])
    assert torch.equal(zero_points.long(), chosen[1])
    assert torch.equal(codes, expected)
    restored = theirs.dequantize_per_token(codes, *chosen, -128, 127, torch.int8, torch.float32)
    assert torch.equal(ops.dequantize_int8(codes, scales, zero_points), restored)


@pytest.mark.parametrize("dim", [8, 32, 80])
def test_groups_of_32_follow_the_formula_of_cactus(isa, dim):
    x = normal(0, 20, 3, dim, dtype=np.float16)
    x[0, 0] = 0
    codes, scales, zero_points = ops.quantize_int8(x, group=32, symmetric=True)
    groups = np.split(x.astype(np.float32), range(32, dim, 32), axis=-1)
    expected = np.maximum(np.stack([abs(g).max(-1) for g in groups], -1) / 127, np.float32(1e-10))
    each = expected.repeat(32, -1)[..., :dim]
    assert zero_points is None
    assert (scales == expected).all()
    assert (codes == np.rint(x * (1 / each))).all()
    assert (ops.dequantize_int8(codes, scales, group=32) == codes * each).all()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize("symmetric", [False, True])
def test_the_ends_of_a_types_range_read_back_finite(isa, dtype, symmetric):
    x = (np.float64([1, -1, 0.3, -0.7]) * float(ml_dtypes.finfo(dtype).max)).astype(dtype)
    out = ops.dequantize_int8(*ops.quantize_int8(x, symmetric=symmetric), out=np.empty_like(x))
    assert error(out, x) < 0.01


def test_bad_input_is_refused():
    codes, scales, _ = ops.quantize_int8(normal(0, 2, 64), group=32)
    with pytest.raises(ValueError, match="row 1 of x holds NaN"):
        ops.quantize_int8(np.float32([[1], [np.nan]]))
    with pytest.raises(ValueError, match="group is 0"):
        ops.quantize_int8(scales, group=0)
    with pytest.raises(ValueError, match="last axis of 1 to 1024"):
        ops.quantize_int8(np.ones((), np.float32))
    with pytest.raises(ValueError, match=r"scales has shape \[2, 2\]"):
        ops.dequantize_int8(codes, scales)
    with pytest.raises(ValueError, match="scales is -"):
        ops.dequantize_int8(codes, -scales, group=32)
