#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "cells/strands.h"

namespace tightkv::llama {

/// What a context shift does to one layer's keys.
struct LayerShift {
  int layer = 0;
  Rope rope;
  float stretch = 1;  // Under YaRN, every key's rotary channels are also multiplied by this.
};

/// Moves each cell's key by so many positions, and encodes nothing again. It is worked out first,
/// so that every key then moves at once, or none does.
class KeyShift {
 public:
  /// `by_cell` is negative for earlier. Returns nothing if keys have already moved by another rope.
  static std::optional<KeyShift> prepare(std::span<const LayerShift> layers,
                                         std::span<const std::int32_t> by_cell, const Cache& cache,
                                         Strands& strands, const CellTable& cells);

  /// The strands must not have changed meanwhile.
  void commit() noexcept;

 private:
  std::vector<std::pair<Strand*, Sequence>> moved_;
};

}  // namespace tightkv::llama
