#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "cells/cell.h"
#include "tightkv/cache.h"

namespace tightkv::llama {

/// How pages are stored, and whose threads work on them.
struct PageSettings {
  Format format = Format::kInt8;
  Format value_format = Format::kInt8;
  std::int64_t recent = LayerOptions{}.recent;
  ParallelFor parallel_for{};
  bool skip_values = false;
};

/// llama.cpp's tensors do not show it; a layer's first attention does.
struct LayerShape {
  int heads = 0;
  int key_dim = 0;
  int value_dim = 0;

  [[nodiscard]] int dim(Side side) const { return side == kKeys ? key_dim : value_dim; }
  bool operator==(const LayerShape&) const = default;
};

/// The layers that are served. Those of one shape share a pool of pages.
class LayerPools {
 public:
  LayerPools(int layers, const PageSettings& settings)
      : settings_(settings), pool_of_(layers, -1) {}

  /// Throws Unservable.
  void add(int layer, const LayerShape& shape);

  /// In ascending order.
  [[nodiscard]] std::span<const int> layers() const { return served_; }
  [[nodiscard]] bool serves(int layer) const { return pool_of_[layer] >= 0; }
  [[nodiscard]] const Cache& cache(int layer) const { return pools_[pool_of_[layer]].cache; }
  [[nodiscard]] const LayerShape& shape(int layer) const { return pools_[pool_of_[layer]].shape; }
  [[nodiscard]] std::size_t bytes() const;

  /// Rows of one part, one after the other.
  template <class Void>
  [[nodiscard]] BasicTensor<Void> tensor(Part part, Void* rows, std::int64_t tokens) const {
    const LayerShape& of = shape(part.layer);
    return BasicTensor<Void>::contiguous(rows, DType::kFloat16, tokens, of.heads,
                                         of.dim(part.side));
  }

 private:
  struct Pool {
    LayerShape shape;
    Cache cache;
  };

  PageSettings settings_;
  std::vector<Pool> pools_;
  std::vector<int> pool_of_;  // By layer; -1 for none.
  std::vector<int> served_;
};

}  // namespace tightkv::llama
