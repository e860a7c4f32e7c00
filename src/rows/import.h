#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kernels/kernels.h"
#include "tightkv/cache.h"

namespace tightkv::detail {

class ArrivingStatistics;

/// Makes a sequence from float16 rows, a side of a layer at a time, with no copy of the rest.
/// Groups that `export_rows` wrote get their pages back. Any other row is kept as a plain number,
/// and is rounded later only as far as its mark allows. The cache's dtype is float16.
class RowImporter {
 public:
  /// If `set_aside` is 0, the rows have no marks, and all have the precision `unmarked`.
  RowImporter(const Cache& cache, std::size_t tokens, int set_aside, Precision unmarked);
  RowImporter(RowImporter&&) noexcept;
  ~RowImporter();

  /// Each of `rows` is a token's [heads][dim]. A layer's keys come before its values. After an
  /// exception, the importer is of no more use.
  void add(int layer, Side side, std::span<const std::uint16_t* const> rows);

  /// Such a token has zeros in place of each row that was not finite.
  [[nodiscard]] bool finite(std::size_t token) const { return !not_finite_[token]; }

  /// Call once, after every side of every layer.
  [[nodiscard]] Sequence finish() { return std::move(sequence_); }

 private:
  Sequence sequence_;
  int set_aside_;
  Precision unmarked_;
  std::vector<std::atomic<bool>> not_finite_;
  std::vector<std::unique_ptr<ArrivingStatistics>> statistics_;  // By layer, between its sides.
};

}  // namespace tightkv::detail
