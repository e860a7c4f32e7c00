"""Programs exported to .pte and run in ExecuTorch's real runtime, against eager results."""

import copy
import ctypes
import os
from functools import partial

import pytest
import torch

pytest.importorskip("executorch", reason="ExecuTorch is not installed; .ci/engines runs these")

from executorch.examples.models.llama.llama_transformer import construct_transformer
from executorch.examples.models.llama.model_args import ModelArgs
from executorch.examples.models.llama.source_transformation import custom_kv_cache as stock
from executorch.exir import EdgeCompileConfig, to_edge
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401
from executorch.extension.pybindings import portable_lib  # noqa: F401
from executorch.kernels import quantized  # noqa: F401
from executorch.runtime import Runtime

from examples_in_docs import blocks, for_executorch
from reference import error, normal
from tightkv.executorch import (
    QuantizedCacheType,
    QuantizedKVCache,
    StaticQuantizedKVCache,
    replace_attention,
)

CONTEXT = 256
TEXT = torch.randint(64, (2, CONTEXT), generator=torch.Generator().manual_seed(0))
# (start, end): a prefill that seals pages, decoding, a rollback, and a restart at position 0.
CALLS = [(0, 150), (150, 151), (151, 152), (152, 200), (190, 191), (0, 3), (3, 4)]
AROUND_THE_RING = [(0, 90), (90, 91), (91, 190), (190, 250), (250, 251)]


class Llama(torch.nn.Module):
    """A tiny one, whose second layer has a window."""

    def __init__(self, **changes):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"dim": 128, "hidden_dim": 64, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2}
        options = {"use_kv_cache": True, "enable_dynamic_shape": True, **sizes}
        options |= {"layer_types": ["full_attention", "sliding_attention"], **changes}
        self.model = construct_transformer(
            ModelArgs(
                vocab_size=64,
                max_batch_size=2,
                max_seq_len=CONTEXT,
                max_context_len=CONTEXT,
                sliding_window=100,
                **options,
            )
        )
        for layer in self.model.layers:  # So that the logits depend on what is attended.
            layer.attention.wq.weight.data *= 4
            layer.attention.wo.weight.data *= 10
        self.requires_grad_(False)

    def forward(self, tokens, input_pos):
        return self.model(tokens, {"input_pos": input_pos})


def inputs(start, end):
    return TEXT[:, start:end].clone(), torch.tensor([start])


def export(module, example, path, dynamic_shapes=None):
    exported = torch.export.export(module, example, dynamic_shapes=dynamic_shapes)
    edge = to_edge(exported, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    path.write_bytes(edge.to_executorch().buffer)
    return path


def load(path):
    method = Runtime.get().load_program(path).load_method("forward")
    return lambda *arguments: method.execute(arguments)[0]


@pytest.fixture(scope="module")
def kernels():
    path = os.environ.get("TIGHTKV_EXECUTORCH_LIBRARY")
    if not path:
        pytest.skip("TIGHTKV_EXECUTORCH_LIBRARY does not name a built kernel library")
    return ctypes.CDLL(path)


@pytest.fixture(scope="module")
def program(kernels, tmp_path_factory):
    path = tmp_path_factory.mktemp("programs") / "llama.pte"
    shapes = ({1: torch.export.Dim("tokens", max=CONTEXT - 1)}, None)
    return export(replace_attention(Llama(), recent=8), inputs(0, 5), path, shapes)


def uncached_logits(end):
    return Llama(use_kv_cache=False).model(TEXT[:, :end])


@pytest.mark.parametrize(
    ("dtype", "format", "tolerance"),
    [(torch.float32, "exact", 1e-5), (torch.float16, "int8", 0.03), (torch.bfloat16, "int8", 0.08)],
)
def test_the_eager_model_matches_the_stock_one(dtype, format, tolerance):
    ours = replace_attention(Llama().to(dtype), format=format, recent=8)
    for start, end in CALLS:
        assert error(ours(*inputs(start, end)).float(), uncached_logits(end)) < tolerance


def test_prefill_decoding_and_a_restart_match_eager_results(isa, program):
    runtime, eager = load(program), replace_attention(Llama(), recent=8)
    for start, end in CALLS:
        logits = runtime(*inputs(start, end))
        assert error(logits, eager(*inputs(start, end))) < 3e-3
        assert error(logits, uncached_logits(end)) < 0.03


def test_two_loaded_programs_keep_their_own_tokens(program):
    first, second = load(program), load(program)
    first(*inputs(0, 20))
    second(TEXT[:, 100:130].clone(), torch.tensor([0]))
    assert error(first(*inputs(20, 21)), uncached_logits(21)) < 3e-3


def test_a_position_past_the_tokens_seen_is_an_error(kernels, program):
    eager = replace_attention(Llama())
    eager(*inputs(0, 4))
    with pytest.raises(ValueError, match="input_pos is 5, but the layer has seen 4 tokens"):
        eager(*inputs(5, 6))

    runtime = load(program)
    runtime(*inputs(0, 4))
    with pytest.raises(RuntimeError, match="0x12"):  # InvalidArgument
        runtime(*inputs(5, 6))
    assert error(runtime(*inputs(4, 5)), uncached_logits(5)) < 3e-3
    kernels.tkv_executorch_release()
    with pytest.raises(RuntimeError, match="0x12"):
        runtime(*inputs(5, 6))


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"use_kv_cache": False}, {}, "use_kv_cache=True"),
        ({"num_kv_shared_layers": 1}, {}, "share KV"),
        ({}, {"format": "int5"}, 'unknown format "int5"'),
    ],
)
def test_what_cannot_be_replaced_is_refused_by_name(changes, options, message):
    with pytest.raises(ValueError, match=message):
        replace_attention(Llama(**changes), **options)


class Update(torch.nn.Module):
    def __init__(self, cache):
        super().__init__()
        self.cache = cache

    def forward(self, input_pos, k, v):
        return torch.cat(self.cache.update(input_pos, k, v))


@pytest.mark.parametrize(
    ("cache_type", "dtype"),
    [
        (QuantizedCacheType.AffineAsymmetric, torch.bfloat16),
        (QuantizedCacheType.AffineSymmetric, torch.float16),
    ],
)
def test_a_16_bit_quantized_cache_exports_to_the_stock_runtime(tmp_path, cache_type, dtype):
    eager = Update(QuantizedKVCache(1, 6, 2, 16, cache_type, use_custom_update_cache_op=True))
    chunks = torch.tensor(normal(0, 2, 2, 1, 2, 3, 16)).to(dtype)
    calls = [(torch.tensor([3 * i]), k.clone(), v.clone()) for i, (k, v) in enumerate(chunks)]
    runtime = load(export(copy.deepcopy(eager), calls[0], tmp_path / "cache.pte"))
    for call in calls:
        result, expected = runtime(*call), eager(*call)
    assert result.dtype == dtype
    assert error(result.float(), expected.float()) < 0.005


@pytest.mark.parametrize("block", list(filter(for_executorch, blocks("docs/engines.md", "python"))))
def test_the_manuals_examples_export_a_prefill_and_keep_the_window(kernels, tmp_path, block):
    llama = Llama()
    exec(block, {"model": llama.model})
    shapes = ({1: torch.export.Dim("tokens", max=100)}, None)
    runtime = load(export(copy.deepcopy(llama), inputs(0, 5), tmp_path / "llama.pte", shapes))
    for start, end in AROUND_THE_RING:
        for model in (llama, runtime):
            assert error(model(*inputs(start, end)), uncached_logits(end)) < 0.05


def quantize(llama, cache=QuantizedKVCache, custom=False):
    for layer in llama.model.layers:
        layer.attention.kv_cache = cache.from_float(
            layer.attention.kv_cache, QuantizedCacheType.AffineAsymmetric, custom
        )


def give_window(llama):
    stock.replace_kv_cache_with_ring_kv_cache(llama.model, [0, 100])


@pytest.mark.parametrize(
    ("dtype", "sliding", "changes"),
    [
        (torch.float32, True, [quantize, replace_attention]),
        (torch.float32, True, [partial(quantize, cache=stock.QuantizedKVCache), replace_attention]),
        (torch.float16, True, [partial(quantize, custom=True)]),
        (torch.float16, False, [quantize, give_window]),
        (torch.float32, False, [replace_attention, give_window]),
    ],
)
def test_a_window_survives_any_order_of_transformations(dtype, sliding, changes):
    llama = Llama(**({} if sliding else {"layer_types": None})).to(dtype)
    for change in changes:
        change(llama)
    for start, end in AROUND_THE_RING:
        assert error(llama(*inputs(start, end)).float(), uncached_logits(end)) < 0.05


def test_what_a_ring_cannot_do_is_refused():
    llama = Llama()
    with pytest.raises(ValueError, match="cannot have a sliding window"):
        StaticQuantizedKVCache.from_float(llama.model.layers[1].attention.kv_cache)
    quantize(llama)
    llama(*inputs(0, 100))
    with pytest.raises(ValueError, match="pass at most 101"):
        llama(*inputs(100, 202))
