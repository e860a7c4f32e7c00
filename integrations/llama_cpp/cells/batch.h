#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cells/layer_pools.h"
#include "cells/mask.h"
#include "cells/strand.h"

namespace tightkv::llama {

/// A run, and the strand that holds what it sees once `appended` has joined it.
struct Step {
  Strand* strand = nullptr;
  std::vector<Cell> appended;  // All staged.
  std::vector<int> queries;
  bool causal = true;
};

/// Which of a batch's masks a layer attends through: the one that it was planned from, or a later.
enum class MaskId : std::uint8_t { kPlanned };

/// The steps of one batch, which every layer takes in its turn. The strands' entries do not change
/// until `settle`, so a batch that stops half way has no effect.
class Batch {
 public:
  Batch(std::vector<Step> steps, CellTable& cells, const LayerPools& pools);

  /// Adds a mask whose every run sees the start of one step's tokens, or returns nothing. Layers
  /// that share a cache may attend with only the queries whose logits are wanted.
  std::optional<MaskId> add_mask(std::vector<Run> runs);

  /// `q` is [queries, heads, key_dim] and `out` [queries, heads, value_dim], in float32. A layer
  /// may come again, when a later one shares its cache.
  void attend(int layer, MaskId mask, const Tensor& q, const MutableTensor& out,
              AttendOptions options);

  /// Whether every layer that is served holds the batch's tokens.
  [[nodiscard]] bool complete() const;
  [[nodiscard]] bool settled() const { return settled_; }

  /// Makes the tokens part of their strands, and unstages them.
  void settle() noexcept;

 private:
  /// Queries that all see the first `length` positions of a strand.
  struct Prefix {
    const Strand* strand;
    std::int64_t length;
    std::vector<int> queries;
  };

  /// The length of the step's strand that holds these many cells and no others, if any does.
  [[nodiscard]] std::optional<std::int64_t> length_holding(const Step& step,
                                                           const std::vector<bool>& seen,
                                                           std::size_t count) const;

  /// Appends all but the last `held_back` of the step's cells.
  void append(int layer, const Step& step, std::size_t held_back);
  void append_and_attend(int layer, const Tensor& q, const MutableTensor& out,
                         const AttendOptions& options);
  void attend_only(const Sequence& sequence, std::span<const int> queries, const Tensor& q,
                   const MutableTensor& out, const AttendOptions& options);

  /// The staged rows of `cells`, copied only if they are not consecutive.
  Tensor staged_rows(Part part, std::span<const Cell> cells);

  /// Calls `call(q, out)` with these queries alone, copied only if they are not consecutive.
  template <class Call>
  void with_queries(std::span<const int> queries, const Tensor& q, const MutableTensor& out,
                    const Call& call);

  std::vector<Step> steps_;
  CellTable& cells_;
  const LayerPools& pools_;
  std::vector<bool> appended_;  // By layer.
  bool settled_ = false;
  std::vector<std::vector<Prefix>> later_masks_;  // By MaskId, less one.

  // The steps that append their queries' own tokens, which all attend in one call.
  std::vector<int> fused_queries_;
  std::vector<Cell> fused_cells_;
  std::vector<std::int64_t> fused_lengths_;

  std::array<std::vector<std::byte>, 2> gathered_rows_;  // By Side.
  std::vector<float> gathered_queries_;
  std::vector<float> gathered_output_;
};

}  // namespace tightkv::llama
