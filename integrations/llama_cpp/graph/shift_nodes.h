#pragma once

#include <optional>
#include <span>
#include <vector>

#include "cells/cell_cache.h"
#include "host/host.h"

namespace tightkv::llama {

/// The nodes by which llama.cpp shifts the keys of a cache's served layers: a ROPE in place, or for
/// quantized keys, one on a copy in floats, which then replaces them.
class ShiftNodes {
 public:
  /// `nodes` are those of the `piece` that touch the layers. Returns nothing unless the pages can
  /// stand in for them all.
  static std::optional<ShiftNodes> prepare(const ggml::Host& host, CellCache& cache,
                                           std::span<ggml::Tensor* const> nodes,
                                           std::span<ggml::Tensor* const> piece);

  /// None of these is to be computed.
  [[nodiscard]] std::span<ggml::Tensor* const> nodes() const { return nodes_; }

  void commit(CellCache& cache) noexcept;

 private:
  KeyShift shift_;
  std::vector<std::int32_t> by_cell_;
  std::vector<ggml::Tensor*> nodes_;
  int first_layer_ = 0;
  bool stretches_ = false;
};

/// How far each of so many cells is to move, if the node is such a shift's. Otherwise it is empty.
std::span<const std::int32_t> distances_of(const ggml::Host& host, const ggml::Tensor& node,
                                           Cell cells);

}  // namespace tightkv::llama
