#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <vector>

#include "cells/block_type.h"
#include "cells/cell.h"
#include "kernels/kernels.h"
#include "tightkv/cache.h"

namespace tightkv::llama {

/// What llama.cpp's tensors do not show of a layer, and its first graph does.
struct LayerShape {
  int heads = 0;
  int key_dim = 0;  // Without the latent, if there is one.
  int value_dim = 0;
  bool latent = false;  // A row of the keys' tensor starts with the values, which have no other.
  bool by_channel = false;  // The values' tensor is [streams][channels][cells].

  bool operator==(const LayerShape&) const = default;
};

struct LayerDescription {
  std::optional<LayerShape> shape;  // Only a layer that has one is served.
  std::optional<Rope> rope;
  /// Unless 0, queries and keys have been through a Hadamard transform of so many channels.
  int mixed = 0;
};

/// By layer of llama.cpp's cache.
using ModelDescription = std::vector<LayerDescription>;

/// One of llama.cpp's own tensors: [cells][heads][dim]. One that a layer lacks has no bytes.
struct Rows {
  std::byte* data = nullptr;
  std::size_t row_bytes = 0;
  std::optional<BlockType> blocks{};  // None for float16.
  /// What a restored row's remainder is of: its own blocks, or those that float16 is rounded to.
  std::optional<BlockType> grid{};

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

/// Every layer of a cache is, or none.
inline bool is_latent(const Cache& cache) { return cache.options().layers.front().latent; }

/// In the order in which llama.cpp saves them: every layer's keys, and then its values, unless
/// those are in the same rows.
inline int number_of(const Cache& cache, Part part) {
  return is_latent(cache) ? 2 * part.layer + part.side : part.side * layers_of(cache) + part.layer;
}

/// By number.
inline std::vector<Part> parts_of(const Cache& cache) {
  std::vector<Part> parts(2 * cache.options().layers.size());
  for (const Side side : {kKeys, kValues}) {
    for (int layer = 0; layer < layers_of(cache); ++layer)
      parts[number_of(cache, {layer, side})] = {layer, side};
  }
  return parts;
}

inline detail::Side core_side(Side side) {
  return side == kKeys ? detail::Side::kKeys : detail::Side::kValues;
}

}  // namespace tightkv::llama
