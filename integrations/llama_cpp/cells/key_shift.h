#pragma once

#include <cstdint>
#include <span>

#include "cells/layer_pools.h"
#include "cells/strand.h"

namespace tightkv::llama {

struct LayerRope {
  int layer = 0;
  Rope rope;
};

/// Moves each cell's key by so many positions, as a context shift does.
struct KeyShift {
  std::span<const LayerRope> layers;
  std::span<const std::int32_t> positions;  // By cell; negative for earlier.

  /// Returns false if some pool has been given another rope, and so cannot be shifted.
  [[nodiscard]] bool fits(const LayerPools& pools) const;

  /// Encodes nothing again. If it throws, only some of the keys have moved.
  void apply(Strands& strands, const CellTable& cells, const LayerPools& pools) const;
};

}  // namespace tightkv::llama
