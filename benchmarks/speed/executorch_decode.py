"""Times one layer's cache update and attention, at 4,096 tokens, in ExecuTorch's runtime.

Usage: python executorch_decode.py path/to/libtightkv_executorch.so
"""

import ctypes
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from executorch.examples.models.llama.attention import AttentionMHA
from executorch.examples.models.llama.model_args import ModelArgs
from executorch.examples.models.llama.rope import Rope
from executorch.examples.models.llama.source_transformation import custom_kv_cache, sdpa
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge
from executorch.exir.passes import MemoryPlanningPass
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401
from executorch.extension.llm.export.export_passes import RemoveRedundantTransposes
from executorch.extension.pybindings import portable_lib
from executorch.kernels import quantized  # noqa: F401
from executorch.runtime import Runtime

from report import times_table
from tightkv._measure.output import plain_console
from tightkv._measure.timing import Contestant, race
from tightkv.executorch import replace_attention
from workload import Shape, Workload, copies_to_pass_the_cpu_cache

SHAPE = Shape(tokens=4096)
CHUNK = 512
ROUNDS = 15
CAPACITY = SHAPE.tokens + 64  # Leaves room for the steps that are timed.

# Their source transformations, as their export script chains them.
CUSTOM = [custom_kv_cache.replace_kv_cache_with_custom_kv_cache, sdpa.replace_sdpa_with_custom_op]
QUANTIZED = [*CUSTOM, custom_kv_cache.replace_kv_cache_with_quantized_kv_cache]
VARIANTS: dict[str, list[Any]] = {
    "ExecuTorch int8, quantized attention": [*QUANTIZED, sdpa.replace_sdpa_with_quantized_sdpa],
    "ExecuTorch int8, float attention": QUANTIZED,
    "ExecuTorch float32": CUSTOM,
    "tightkv int8": [replace_attention],
}


class Step(torch.nn.Module):
    """A Llama attention layer without its projections."""

    def __init__(self, transformations: list[Any]) -> None:
        super().__init__()
        args = ModelArgs(
            dim=SHAPE.heads * SHAPE.dim,
            n_heads=SHAPE.heads,
            n_kv_heads=SHAPE.kv_heads,
            max_batch_size=1,
            max_context_len=CAPACITY,
            use_kv_cache=True,
        )
        self.layer = AttentionMHA(args, 0, Rope(args))
        del self.layer.wq, self.layer.wk, self.layer.wv, self.layer.wo, self.layer.mask
        for transform in transformations:
            transform(self)

    def forward(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, input_pos: torch.Tensor
    ) -> Any:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        k, v = self.layer.kv_cache.update(input_pos, k, v)
        return self.layer.SDPA(input_pos, q, k, v, 1, q.shape[2], None)


def inputs(name: str, work: Workload, start: int, end: int) -> tuple[torch.Tensor, ...]:
    """ExecuTorch's operators can fill a cache for a single query, which shortens the setup."""
    q = work.q.expand(end - start if name.startswith("tightkv") else 1, -1, -1)
    tensors = (x[None].float().contiguous() for x in (q, work.k[start:end], work.v[start:end]))
    return (*tensors, torch.tensor([start]))


def export(name: str, work: Workload, path: Path) -> None:
    """With the passes of ExecuTorch's own export script, which spare it copies of its cache."""
    example = inputs(name, work, 0, 3)
    tokens = {1: torch.export.Dim("tokens", max=CHUNK)}
    shapes = (tokens if example[0].shape[1] > 1 else None, tokens, tokens, None)
    module = torch.export.export(
        Step(VARIANTS[name]), example, dynamic_shapes=shapes, strict=True
    ).module()
    module = RemoveRedundantTransposes()(module).graph_module
    exported = torch.export.export(module, example, dynamic_shapes=shapes, strict=True)
    edge = to_edge(exported, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    planning = MemoryPlanningPass(alloc_graph_input=False)
    config = ExecutorchBackendConfig(memory_planning_pass=planning)
    path.write_bytes(edge.to_executorch(config).buffer)


def contestant(name: str, work: Workload, path: Path) -> Contestant:
    size = 2 * work.k.numel() * (4 if name.endswith("float32") else 1)
    methods = [
        Runtime.get().load_program(path).load_method("forward")
        for _ in range(copies_to_pass_the_cpu_cache(size))
    ]
    last = SHAPE.tokens - 1
    for method in methods:
        for start in range(0, last, CHUNK):
            method.execute(inputs(name, work, start, min(start + CHUNK, last)))
    *step, _ = inputs(name, work, last, last + 1)
    positions = [iter(torch.arange(last, CAPACITY).split(1)) for _ in methods]

    def run(copy: int) -> Any:
        return methods[copy].execute((*step, next(positions[copy])))[0]

    return Contestant(name, run, size, len(methods), work.error(run(0).view(work.q.shape)))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    ctypes.CDLL(sys.argv[1])
    portable_lib._unsafe_reset_threadpool(torch.get_num_threads())
    workload = Workload(SHAPE)
    contestants = []
    with tempfile.TemporaryDirectory() as folder:
        for variant in VARIANTS:
            program = Path(folder, f"{variant}.pte")
            export(variant, workload, program)
            contestants.append(contestant(variant, workload, program))
        results = race("ExecuTorch", "one decode step", contestants, ROUNDS)
    plain_console().print(times_table(results, peer="ExecuTorch int8"))
