#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cells/cell_cache.h"
#include "graph/inputs.h"

namespace tightkv::llama {

/// A SET_ROWS node that writes a batch's keys or values to one layer of a cache.
class WriteNode {
 public:
  /// Throws Unservable.
  WriteNode(const ggml::Host& host, const ggml::Tensor& node, Wanted wanted = {});

  [[nodiscard]] Part part() const { return part_; }

  /// By token.
  [[nodiscard]] std::span<const std::int64_t> cells() const { return cells_; }

  [[nodiscard]] Wanted wanted() const { return wanted_; }

  void stage(CellCache& cache) const;

 private:
  Part part_;
  std::vector<std::int64_t> cells_;
  Tensor rows_;
  Wanted wanted_;
};

}  // namespace tightkv::llama
