#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <vector>

#include "cells/cell.h"
#include "kernels/kernels.h"
#include "tightkv/cache.h"

namespace tightkv::llama {

/// What llama.cpp's tensors do not show of a layer, and its first graph does.
struct LayerShape {
  int heads = 0;
  int key_dim = 0;
  int value_dim = 0;

  bool operator==(const LayerShape&) const = default;
};

struct LayerDescription {
  std::optional<LayerShape> shape;  // Only a layer that has one is served.
  std::optional<Rope> rope;
};

/// By layer of llama.cpp's cache.
using ModelDescription = std::vector<LayerDescription>;

/// One of llama.cpp's own float16 tensors: [cells][heads][dim].
struct Rows {
  std::byte* data = nullptr;
  std::size_t row_bytes = 0;

  [[nodiscard]] std::byte* of(Cell cell) const { return data + cell * row_bytes; }
};

using LayerRows = std::array<Rows, 2>;  // By Side.

inline int layers_of(const Cache& cache) { return static_cast<int>(cache.options().layers.size()); }
inline int heads_of(const Cache& cache, Part part) {
  return cache.options().layers[part.layer].kv_heads;
}

inline int dim_of(const Cache& cache, Part part) {
  const LayerOptions& layer = cache.options().layers[part.layer];
  return part.side == kKeys ? layer.head_dim : layer.value_dim.value_or(layer.head_dim);
}

/// How many numbers a row has.
inline std::size_t row_size(const Cache& cache, Part part) {
  return static_cast<std::size_t>(heads_of(cache, part)) * dim_of(cache, part);
}

/// In the order in which llama.cpp saves them: every layer's keys, and then its values.
inline std::vector<Part> parts_of(const Cache& cache) {
  std::vector<Part> parts;
  for (const Side side : {kKeys, kValues}) {
    for (int layer = 0; layer < layers_of(cache); ++layer) parts.push_back({layer, side});
  }
  return parts;
}

inline int number_of(const Cache& cache, Part part) {
  return part.side * layers_of(cache) + part.layer;
}

inline detail::Side core_side(Side side) {
  return side == kKeys ? detail::Side::kKeys : detail::Side::kValues;
}

}  // namespace tightkv::llama
