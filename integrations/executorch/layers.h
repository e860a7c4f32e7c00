// ExecuTorch gives an operator no state of its own, so layers are kept here, each found by the
// address of a buffer in its program. Two loaded programs therefore never share one.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "tightkv/cache.h"

namespace tightkv::executorch_kernels {

struct Layer {
  Cache cache;
  std::vector<Sequence> rows;  // One for each row of the batch.
};

/// Null unless `state` holds what `store_layer` last wrote there.
std::shared_ptr<Layer> find_layer(const std::int64_t* state);

/// Frees the layer that `state` had before.
void store_layer(std::int64_t* state, std::shared_ptr<Layer> layer);

}  // namespace tightkv::executorch_kernels

/// Frees the tokens of every program, which must then start again at position 0. The runtime does
/// not tell an operator when its program is unloaded.
extern "C" TIGHTKV_API void tkv_executorch_release();
