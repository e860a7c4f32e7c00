#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "arrays/addressing.h"
#include "common/scratch.h"
#include "kernels/kernels.h"

namespace tightkv::detail {

/// Checked pools and their block table. FP8 pools carry their FP8 type, never uint8.
struct PagedPools {
  Array keys;
  Array values;
  Array block_table;
  LaneFormat format;  // Of the pages that are gathered from them.
};

/// Presents some heads of one sequence as open pages of ours, one at a time. Each is built in the
/// same memory, which stays in the CPU's cache.
class PageGatherer {
 public:
  /// Covers the positions [begin, end), and `heads` heads from `first_head` on.
  PageGatherer(const Kernels& kernels, const PagedPools& pools, std::int64_t sequence,
               int first_head, int heads, std::int64_t begin, std::int64_t end, Scratch& scratch);

  /// Moves to the next 64 tokens, or to the first. False if none are left.
  bool advance();

  /// Those tokens of head `first_head + head`. Valid until the next call.
  const Page& gather(int head);

 private:
  /// Addresses in one pool.
  struct Rows {
    const Array* pool;
    const std::byte** current;   // [64], of `first_head`
    const std::byte** upcoming;  // [64][heads]: all the rows of the next 64 tokens.
  };

  void look_ahead();
  [[nodiscard]] ScatteredRows rows_of(const Rows& rows, int head) const;

  const Kernels& kernels_;
  const PagedPools& pools_;
  std::int64_t sequence_;
  int first_head_;
  int heads_;
  std::int64_t next_;  // The position of the first upcoming token.
  std::int64_t end_;
  int upcoming_ = 0;
  std::array<Rows, 2> sides_;
  Page page_;
};

}  // namespace tightkv::detail
