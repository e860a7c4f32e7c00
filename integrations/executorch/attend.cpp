// Registers `tightkv::attend.out`, whose schema is in python/tightkv/executorch/_operator.py.
#include <executorch/extension/kernel_util/make_boxed_from_unboxed_functor.h>
#include <executorch/runtime/kernel/kernel_includes.h>
#include <executorch/runtime/kernel/thread_parallel_interface.h>

#include <stdexcept>
#include <string>
#include <string_view>

#include "layers.h"

namespace tightkv::executorch_kernels {
namespace {

using executorch::aten::ScalarType;
using executorch::runtime::Error;
using executorch::runtime::KernelRuntimeContext;
using RuntimeTensor = executorch::aten::Tensor;

DType dtype_of(const std::string& name, const RuntimeTensor& tensor) {
  if (tensor.scalar_type() == ScalarType::Float) return DType::kFloat32;
  if (tensor.scalar_type() == ScalarType::Half) return DType::kFloat16;
  if (tensor.scalar_type() == ScalarType::BFloat16) return DType::kBFloat16;
  throw std::invalid_argument(name + " is not float32, float16 or bfloat16; convert the model");
}

/// [batch, tokens, heads, dim] as [batch * tokens, heads, dim].
template <class Void>
BasicTensor<Void> flatten(const std::string& name, const RuntimeTensor& tensor,
                          const RuntimeTensor& q) {
  if (tensor.dim() != 4 || tensor.size(0) != q.size(0) || tensor.size(1) != q.size(1) ||
      !executorch::runtime::is_contiguous_dim_order(tensor.dim_order().data(), 4)) {
    throw std::invalid_argument(name + " must be a contiguous [batch, tokens, heads, dim], " +
                                "with the batch and tokens of q");
  }
  return BasicTensor<Void>::contiguous(tensor.mutable_data_ptr(), dtype_of(name, tensor),
                                       tensor.size(0) * tensor.size(1), tensor.size(2),
                                       tensor.size(3));
}

std::int64_t* first_int64(const std::string& name, const RuntimeTensor& tensor) {
  if (tensor.scalar_type() != ScalarType::Long || tensor.numel() == 0) {
    throw std::invalid_argument(name + " must hold at least one int64");
  }
  return tensor.mutable_data_ptr<std::int64_t>();
}

/// A second pool of threads would fight the runtime's for the cores.
void run_on_runtime_threads(void* /*context*/, std::size_t count, ParallelFor::Task task,
                            void* argument) {
  executorch::extension::parallel_for(0, static_cast<std::int64_t>(count), 1,
                                      [&](std::int64_t begin, std::int64_t end) {
                                        for (auto i = begin; i < end; ++i) task(argument, i);
                                      });
}

std::shared_ptr<Layer> new_layer(const Tensor& k, std::int64_t batch, LayerOptions options) {
  options.kv_heads = static_cast<int>(k.shape[1]);
  options.head_dim = static_cast<int>(k.shape[2]);
  const bool halve = k.dtype == DType::kFloat32 && options.format != Format::kExact;
  auto layer = std::make_shared<Layer>(
      Layer{Cache({.layers = {options},
                   .dtype = halve ? DType::kFloat16 : k.dtype,
                   .policy = Policy{.name = "keydiff"},  // It tracks nothing.
                   .parallel_for = {run_on_runtime_threads}}),
            {}});
  for (std::int64_t i = 0; i < batch; ++i) layer->rows.push_back(layer->cache.sequence());
  return layer;
}

/// `known` itself if it ends at `start`, and otherwise a shorter copy, so that a call that fails
/// changes nothing.
std::shared_ptr<Layer> layer_ending_at(const std::shared_ptr<Layer>& known, std::int64_t start) {
  const std::int64_t seen = known && !known->rows.empty() ? known->rows[0].length() : 0;
  if (start < 0 || start > seen) {
    throw std::invalid_argument("input_pos is " + std::to_string(start) +
                                ", but the layer has seen " + std::to_string(seen) +
                                " tokens; use 0 to " + std::to_string(seen));
  }
  if (start == seen) return known;
  auto shorter = std::make_shared<Layer>(Layer{known->cache, {}});
  for (const Sequence& row : known->rows) shorter->rows.emplace_back(row.fork()).truncate(start);
  return shorter;
}

RuntimeTensor& attend_out(KernelRuntimeContext& context, const RuntimeTensor& q,
                          const RuntimeTensor& k, const RuntimeTensor& v,
                          const RuntimeTensor& input_pos, const RuntimeTensor& state,
                          std::string_view format, std::int64_t recent, std::int64_t window,
                          RuntimeTensor& out) try {
  const auto queries = flatten<const void>("q", q, q);
  const auto keys = flatten<const void>("k", k, q);
  const auto values = flatten<const void>("v", v, q);
  if (executorch::runtime::resize_tensor(out, q.sizes()) != Error::Ok) {
    throw std::invalid_argument("out cannot take the shape of q; export for more tokens");
  }
  const std::int64_t start = *first_int64("input_pos", input_pos);
  std::int64_t* ticket = first_int64("state", state);
  const std::shared_ptr<Layer> known = find_layer(ticket);
  const std::shared_ptr<Layer> layer =
      start != 0 ? layer_ending_at(known, start)
                 : new_layer(keys, q.size(0),
                             {.format = parse_format(format),
                              .recent = recent,
                              .window = window == 0 ? std::nullopt : std::optional(window)});

  std::vector<Sequence*> rows;
  for (Sequence& row : layer->rows) rows.push_back(&row);
  layer->cache.attend(0, rows, queries, keys, values,
                      std::vector<std::int64_t>(q.size(0), q.size(1)),
                      flatten<void>("out", out, q));
  if (layer != known) store_layer(ticket, layer);
  return out;
} catch (const std::exception& error) {
  ET_LOG(Error, "tightkv::attend: %s", error.what());
  const bool bad_input = dynamic_cast<const std::invalid_argument*>(&error) != nullptr;
  context.fail(bad_input ? Error::InvalidArgument : Error::MemoryAllocationFailed);
  return out;
}

EXECUTORCH_LIBRARY(tightkv, "attend.out", attend_out);

}  // namespace
}  // namespace tightkv::executorch_kernels
