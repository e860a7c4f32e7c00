"""ONNX Runtime's GroupQueryAttention over a quantized cache, updated in place."""

from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from contestants import checked, copies_for
from tightkv._measure.timing import Contestant
from workload import Shape, Workload


def contestants(work: Workload) -> list[Contestant]:
    """Empty where ONNX Runtime is not installed."""
    if find_spec("onnxruntime") is None or find_spec("onnx") is None:
        return []
    return [_contestant(work, bits) for bits in (8, 4)]


def _quantize(tokens: torch.Tensor, bits: int, batch: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Codes as [batch, heads, tokens, bytes], and one scale, the best for N(0,1)."""
    scale = 0.031 if bits == 8 else 0.34
    limit = 2 ** (bits - 1)
    codes = (tokens.transpose(0, 1).float() / scale).round().clamp(-limit, limit - 1).to(torch.int8)
    if bits == 4:
        nibbles = (codes + limit).to(torch.uint8)
        codes = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    return codes.repeat(batch, 1, 1, 1).numpy(), np.full(1, scale, np.float32)


def _session(shape: Shape, bits: int, inputs: dict[str, NDArray[Any]]) -> Any:
    import onnxruntime
    from onnx import helper

    def declare(name: str, like: str) -> Any:
        array = inputs[like]
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
        )

    outputs = {"out": "q", "present_k": "past_k", "present_v": "past_v"}
    node = helper.make_node(
        "GroupQueryAttention",
        ["q", "k", "v", "past_k", "past_v", "last", "total", *[""] * 5, "k_scale", "v_scale"],
        list(outputs),
        domain="com.microsoft",
        num_heads=shape.heads,
        kv_num_heads=shape.kv_heads,
        k_quant_type="PER_TENSOR",
        v_quant_type="PER_TENSOR",
        kv_cache_bit_width=bits,
    )
    graph = helper.make_graph(
        [node],
        "attention",
        [declare(name, name) for name in inputs],
        [declare(*pair) for pair in outputs.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its idle threads would otherwise spin through the other contestants' turns.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )


def _contestant(work: Workload, bits: int) -> Contestant:
    from onnxruntime import OrtValue

    shape = work.shape
    inputs = {
        name: x[-shape.queries :].float().flatten(1).repeat(shape.batch, 1, 1).numpy()
        for name, x in [("q", work.q), ("k", work.k), ("v", work.v)]
    }
    inputs["past_k"], inputs["k_scale"] = _quantize(work.k, bits, shape.batch)
    inputs["past_v"], inputs["v_scale"] = _quantize(work.v, bits, shape.batch)
    inputs["last"] = np.full(shape.batch, shape.tokens - 1, np.int32)
    inputs["total"] = np.full(1, shape.tokens, np.int32)
    session = _session(shape, bits, inputs)
    out = np.empty_like(inputs["q"])

    def bind() -> tuple[Any, dict[str, Any]]:
        binding = session.io_binding()
        values = {name: OrtValue.ortvalue_from_numpy(x.copy()) for name, x in inputs.items()}
        for name, value in values.items():
            binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output("out", OrtValue.ortvalue_from_numpy(out))
        binding.bind_ortvalue_output("present_k", values["past_k"])
        binding.bind_ortvalue_output("present_v", values["past_v"])
        return binding, values

    size = 2 * inputs["past_k"].nbytes
    copies = [bind() for _ in range(copies_for(shape, size))]

    def run(copy: int) -> None:
        session.run_with_iobinding(copies[copy][0])

    run(0)
    entry = Contestant(f"ONNX Runtime int{bits}", run, size, len(copies))
    like = "int8" if bits == 8 else "int3"  # With one scale for all, its int4 errs by 21%.
    return checked(work, entry, torch.from_numpy(out[-1]).unflatten(1, (shape.heads, -1)), like)
