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

/// The steps of one batch, which every layer takes in its turn. The strands' entries do not change
/// until `settle`, so a batch that stops half way has no effect.
class Batch {
 public:
  Batch(std::vector<Step> steps, CellTable& cells, const LayerPools& pools);

  /// `q` is [queries, heads, key_dim] and `out` [queries, heads, value_dim], in float32. A layer
  /// may come again, when a later one shares its cache.
  void attend(int layer, const Tensor& q, const MutableTensor& out, const AttendOptions& options);

  /// Whether every layer that is served holds the batch's tokens.
  [[nodiscard]] bool complete() const;
  [[nodiscard]] bool settled() const { return settled_; }

  /// Makes the tokens part of their strands, and unstages them.
  void settle() noexcept;

 private:
  /// Appends what `step` has beside its queries' own tokens, or all if it `fuses` with none.
  void prepare(int layer, const Step& step);
  void append_and_attend(int layer, const Tensor& q, const MutableTensor& out,
                         const AttendOptions& options);
  void attend_only(int layer, const Step& step, const Tensor& q, const MutableTensor& out,
                   AttendOptions options);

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

  // The steps that append their queries' own tokens, which all attend in one call.
  std::vector<int> fused_queries_;
  std::vector<Cell> fused_cells_;
  std::vector<std::int64_t> fused_lengths_;

  std::array<std::vector<std::byte>, 2> gathered_rows_;  // By Side.
  std::vector<float> gathered_queries_;
  std::vector<float> gathered_output_;
};

}  // namespace tightkv::llama
