#pragma once

#include <span>
#include <vector>

#include "cells/cell_cache.h"
#include "graph/inputs.h"
#include "graph/unfused.h"

namespace tightkv::llama {

/// Attention whose keys and values are one layer of a cache, in tightkv's terms.
class AttentionNode {
 public:
  /// From a FLASH_ATTN_EXT node, or from those that stand for one. Both throw Unservable.
  explicit AttentionNode(const ggml::Tensor& node, Wanted wanted = {});
  AttentionNode(const ggml::Host& host, const UnfusedAttention& nodes, Wanted wanted = {});

  [[nodiscard]] int layer() const { return layer_; }
  [[nodiscard]] const LayerShape& shape() const { return shape_; }
  [[nodiscard]] const ggml::Tensor* mask() const { return sources_[ggml::kMask]; }

  /// One for each stream, or each list of cells, before any of the graph's `nodes` is computed.
  /// Throws Unservable.
  [[nodiscard]] std::vector<Mask> masks(const ggml::Host& host,
                                        std::span<ggml::Tensor* const> nodes) const;

  /// llama.cpp attends up to the last cell in use, so any after it are free.
  void forget_unused_cells(CellCache& cache) const;

  /// `out` is [streams][tokens][heads][value dim], as FLASH_ATTN_EXT's result is.
  void attend(CellCache& cache, MaskId mask_id, int threads, float* out) const;
  [[nodiscard]] std::size_t result_size() const {
    return static_cast<std::size_t>(q_.shape[0] * q_.shape[1] * shape_.value_dim);
  }

  /// Copies such a result to the last node of unfused attention, which has heads outside tokens.
  void copy_by_head(const float* from, ggml::Tensor& result) const;

 private:
  using Sources = std::array<const ggml::Tensor*, ggml::kAttentionSources>;

  void read(const ggml::Tensor& node, const ggml::AttentionParams& params, Wanted wanted);

  Sources sources_{};
  Wanted wanted_;
  int layer_ = 0;
  LayerShape shape_;
  Tensor q_;
  AttendOptions options_;
};

/// The masks of `queries` queries in each of so many `slices`, over a view of a cache's `keys`.
/// `lists` is null, or has the cells that each slice's columns stand for.
std::vector<Mask> masks_of(const ggml::Tensor& mask, const ggml::Tensor& keys,
                           const ggml::Tensor* lists, std::int64_t queries, std::int64_t slices);

}  // namespace tightkv::llama
