// The one loop behind all attention: it divides a plan among threads, runs each part, merges the
// softmaxes of blocks that were split, and finishes them. Where tokens lie is a source's business.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "attention/output.h"
#include "attention/plan.h"
#include "attention/schedule.h"
#include "common/executor.h"

namespace tightkv::detail {

/// One KV head of a block: its rows, which the source may edit, and their softmax so far.
struct HeadRows {
  LoadedQueries queries;
  SoftmaxState state;
};

/// The keys and values that a plan reads. It is called from several threads at once.
class PageSource {
 public:
  virtual ~PageSource() = default;

  /// How many pages the block sees, and what one costs.
  [[nodiscard]] virtual Workload workload(const RowBlock& block) const = 0;

  /// Adds those pages from number `begin` up to `end` to the softmax of each of the block's heads.
  virtual void accumulate(const RowBlock& block, std::size_t begin, std::size_t end,
                          std::span<const HeadRows> heads) const = 0;

  /// Whether any token is held where a row looks.
  [[nodiscard]] virtual bool sees_a_token(const RowBlock& block, std::int64_t row) const = 0;

  /// A head's keys are stored so many times too small.
  [[nodiscard]] virtual float key_factor(const RowBlock& /*block*/, int /*head*/) const {
    return 1;
  }

  /// May rescale or refuse a row's weighted sum of values, on its way to `out[token][query_head]`.
  virtual void finish_values(std::span<float> /*sum*/, const RowBlock& /*block*/, int /*head*/,
                             std::int64_t /*token*/, std::int64_t /*query_head*/) const {}
};

/// Other work of the call, which changes nothing that attention reads, and shares its threads.
class SideTasks {
 public:
  virtual ~SideTasks() = default;

  [[nodiscard]] virtual std::size_t count() const = 0;
  [[nodiscard]] virtual bool worth_threads() const = 0;
  virtual void run(std::size_t index) = 0;
};

void run_attention(const Kernels& kernels, const Executor& executor, std::span<const RowBlock> plan,
                   const PageSource& source, const SoftmaxOutput& output,
                   SideTasks* side_tasks = nullptr);

}  // namespace tightkv::detail
