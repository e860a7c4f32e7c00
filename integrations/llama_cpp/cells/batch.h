#pragma once

#include <cstddef>
#include <deque>
#include <span>
#include <vector>

#include "cells/planner.h"
#include "cells/staging.h"

namespace tightkv::llama {

/// A token that a batch writes.
struct NewToken {
  Cell cell;
  Token token;
};

/// Which of a batch's masks a layer attends through. The first is the one that it is planned from.
using MaskId = std::size_t;

/// One of llama.cpp's micro-batches, which every layer takes in its turn. If it is destroyed before
/// all have, its tokens are forgotten, and the others stay as they were.
class Batch {
 public:
  /// A batch with no tokens only reads, as a draft model may.
  Batch(std::span<const NewToken> tokens, const Cache& cache, CellTable& cells, Strands& strands,
        Staging& staging);
  ~Batch();
  Batch(const Batch&) = delete;
  Batch& operator=(const Batch&) = delete;

  [[nodiscard]] std::span<const Cell> written() const { return written_; }

  /// Throws Unservable if a later mask needs the tokens in another order than the first.
  MaskId add_mask(std::span<const Mask> masks);

  /// `q` is [queries, heads, key_dim] and `out` [queries, heads, value_dim], in float32. The
  /// layer's rows have been staged. It may come again, when a later layer shares its cache.
  void attend(int layer, MaskId mask, const Tensor& q, const MutableTensor& out,
              const AttendOptions& options);

  /// Whether every layer has its rows, if only staged.
  [[nodiscard]] bool fully_written() const;
  /// Whether every layer has them in its pages.
  [[nodiscard]] bool complete() const { return layers_missing_ == 0; }
  [[nodiscard]] bool planned() const { return !masks_.empty(); }

  /// Completes a batch that is fully written, though some layers have not attended.
  void flush();

 private:
  using Steps = std::vector<Step>;

  void plan(std::vector<Run> runs);
  void enter(const Step& step) noexcept;

  /// Appends the layer's rows to each strand that lacks them, unless `left_out(step)`.
  template <class Test>
  void append(int layer, const Test& left_out);
  void mark_appended(int layer) noexcept;
  bool zero_rows_that_are_not_finite(int layer);

  void attend_finite(int layer, MaskId mask, const Tensor& q, const MutableTensor& out,
                     const AttendOptions& options);
  void spoil_what_sees_no_number(const Steps& steps, const MutableTensor& out) const;

  const Cache& cache_;
  CellTable& cells_;
  Strands& strands_;
  Staging& staging_;
  std::vector<Cell> written_;   // By row.
  std::deque<Steps> masks_;     // By MaskId.
  std::vector<bool> appended_;  // By layer.
  int layers_missing_;

  /// The steps that append a token for each query, which all attend in one call.
  struct {
    std::vector<Sequence*> sequences;
    std::vector<std::int64_t> lengths;
    std::vector<int> queries;
    std::vector<int> rows;
    std::vector<detail::Sight> sights;
  } fused_;
};

}  // namespace tightkv::llama
