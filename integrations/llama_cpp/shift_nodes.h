#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "cells/cell_cache.h"
#include "host/host.h"

namespace tightkv::llama {

/// The ROPE nodes by which llama.cpp shifts the keys of a cache in place.
class ShiftNodes {
 public:
  /// Returns nothing unless every node is one that the cache can stand in for. Each rope is
  /// measured by having ggml `compute` a small graph, so every kind of scaling comes out right.
  static std::optional<ShiftNodes> parse(const ggml::Host& host, const CellCache& cache,
                                         std::span<ggml::Tensor* const> nodes,
                                         const std::function<ggml::Status(ggml::Graph*)>& compute);

  [[nodiscard]] KeyShift shift() const { return {layers_, positions_}; }

 private:
  std::vector<LayerRope> layers_;
  std::vector<std::int32_t> positions_;
};

}  // namespace tightkv::llama
