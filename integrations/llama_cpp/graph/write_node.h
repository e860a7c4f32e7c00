#pragma once

#include <cstdint>
#include <span>

#include "cells/cell_cache.h"
#include "graph/inputs.h"

namespace tightkv::llama {

Unservable flash_attention_is_off();

/// A SET_ROWS node that writes a batch's keys or values to one layer of a cache.
class WriteNode {
 public:
  /// Throws Unservable.
  WriteNode(const ggml::Host& host, const ggml::Tensor& node, Cell cells_in_cache,
            Wanted wanted = {});

  [[nodiscard]] Part part() const { return part_; }

  /// By token. It holds them only until the graph is computed.
  [[nodiscard]] std::span<const std::int64_t> cells() const { return cells_; }

  [[nodiscard]] Wanted wanted() const { return wanted_; }

  /// The node that computes the rows.
  [[nodiscard]] const ggml::Tensor& source() const { return *source_; }

  void stage(CellCache& cache) const;

 private:
  Part part_;
  std::span<const std::int64_t> cells_;
  const ggml::Tensor* source_;
  Tensor rows_;
  Wanted wanted_;
};

}  // namespace tightkv::llama
