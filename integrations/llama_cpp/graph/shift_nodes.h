#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cells/cell_cache.h"
#include "host/host.h"

namespace tightkv::llama {

/// The ROPE nodes by which llama.cpp shifts the keys of a cache's served layers in place.
class ShiftNodes {
 public:
  /// Returns nothing unless the pages can stand in for every node.
  static std::optional<ShiftNodes> prepare(const ggml::Host& host, CellCache& cache,
                                           std::span<ggml::Tensor* const> nodes);

  void commit(CellCache& cache) noexcept;

 private:
  KeyShift shift_;
  std::vector<std::int32_t> by_cell_;
  int first_layer_ = 0;
};

/// How far each of so many cells is to move, if the node is such a shift's. Otherwise it is empty.
std::span<const std::int32_t> distances_of(const ggml::Host& host, const ggml::Tensor& node,
                                           Cell cells);

}  // namespace tightkv::llama
