// A call's query rows, cut into blocks that each pass over their pages once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "attention/queries.h"

namespace tightkv::detail {

/// The same query rows of one or more KV heads of a sequence.
struct RowBlock {
  std::size_t sequence;  // Its index in the call.
  const Queries* queries;
  int first_head;
  int heads;
  std::int64_t first_row;
  int rows;  // Of each head.

  /// From the oldest position that any row sees to the newest, sinks set apart aside.
  [[nodiscard]] Sight sight() const {
    return {queries->sight(first_row).oldest, queries->sight(first_row + rows - 1).newest};
  }
};

/// How pages lie in memory, and so the order in which blocks should read them.
enum class PageOrder : std::uint8_t {
  kByHead,   // A block has one head, and a head's blocks follow each other.
  kByToken,  // A block has as many heads as its rows leave room for.
};

/// Blocks that cover every row of every head once. They point into `sequences`.
std::span<const RowBlock> plan_blocks(std::span<const Queries> sequences, int heads,
                                      PageOrder order, Scratch& scratch);

}  // namespace tightkv::detail
