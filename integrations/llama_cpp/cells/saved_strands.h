// llama.cpp saves a slot as float16 rows, and restores it by writing them back. Encoding such rows
// again would add to their error each time. So the strands that were saved are kept, with a digest
// of each token's rows, and a restore that brings the same rows gets the same pages.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <vector>

#include "cells/layer_pools.h"
#include "cells/strand.h"
#include "common/executor.h"

namespace tightkv::llama {

/// A digest of each cell's rows, taken as they pass in llama.cpp's order: the keys of every layer,
/// then the values. Rows that come in another order leave their cell without one.
class RowDigests {
 public:
  using Digest = std::uint64_t;
  static constexpr Digest kNone = 0;

  RowDigests(const CellTable& cells, const ParallelFor& parallel_for);

  void add(Part part, Cell first, Cell stop, const std::byte* rows);
  void clear() noexcept;

  [[nodiscard]] Digest of(Cell cell) const {
    return parts_[cell] == all_parts() ? sums_[cell] : kNone;
  }
  [[nodiscard]] bool empty() const { return begun_ == 0; }
  [[nodiscard]] bool finished() const { return begun_ != 0 && finished_ == begun_; }

 private:
  [[nodiscard]] int all_parts() const { return 2 * cells_.layers(); }

  const CellTable& cells_;
  detail::Executor executor_;
  std::vector<Digest> sums_;
  std::vector<std::int32_t> parts_;  // How many are in each sum.
  Cell begun_ = 0;
  Cell finished_ = 0;
};

class SavedStrands {
 public:
  /// Keeps forks of the strands that hold the cells with a digest.
  void remember(const Strands& strands, const CellTable& cells, const RowDigests& digests);

  /// Gives the cells with a digest the pages that they were saved from, and unstages them.
  void relink(Strands& strands, CellTable& cells, const RowDigests& digests);

  /// Forgets the oldest until the pages take no more than llama.cpp's own cache would.
  void make_room(const CellTable& cells, const LayerPools& pools);

  void forget() noexcept { saved_.clear(); }

 private:
  struct Saved {
    Strand strand;
    std::vector<RowDigests::Digest> digests;  // By entry.
  };

  std::deque<Saved> saved_;  // Oldest first.
};

}  // namespace tightkv::llama
