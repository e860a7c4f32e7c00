#pragma once

#include <span>
#include <vector>

#include "cells/cell_cache.h"
#include "graph/inputs.h"

namespace tightkv::llama {

/// A FLASH_ATTN_EXT node whose keys and values are one layer of a cache, in tightkv's terms.
class AttentionNode {
 public:
  /// Throws Unservable.
  explicit AttentionNode(const ggml::Tensor& node, Wanted wanted = {});

  [[nodiscard]] int layer() const { return layer_; }
  [[nodiscard]] const LayerShape& shape() const { return shape_; }
  [[nodiscard]] const ggml::Tensor* mask() const { return node_->src[ggml::kMask]; }

  /// One for each stream, or each list of cells, before any of the graph's `nodes` is computed.
  /// Throws Unservable.
  [[nodiscard]] std::vector<Mask> masks(const ggml::Host& host,
                                        std::span<ggml::Tensor* const> nodes) const;

  /// llama.cpp attends up to the last cell in use, so any after it are free.
  void forget_unused_cells(CellCache& cache) const;

  void attend(CellCache& cache, MaskId mask_id, int threads) const;

 private:
  const ggml::Tensor* node_;
  Wanted wanted_;
  int layer_ = 0;
  LayerShape shape_;
  Tensor q_;
  MutableTensor out_;
  AttendOptions options_;
};

/// The masks of `queries` queries in each of so many `slices`, over a view of a cache's `keys`.
/// `lists` is null, or has the cells that each slice's columns stand for.
std::vector<Mask> masks_of(const ggml::Tensor& mask, const ggml::Tensor& keys,
                           const ggml::Tensor* lists, std::int64_t queries, std::int64_t slices);

}  // namespace tightkv::llama
