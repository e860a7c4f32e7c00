#include "attention/plan.h"

#include <algorithm>

namespace tightkv::detail {
namespace {

template <class Visit>
void for_each_row_block(std::span<const Queries> sequences, int heads, PageOrder order,
                        const Visit& visit) {
  constexpr int kMostRows = LoadedQueries::kMostRows;
  for (std::size_t index = 0; index < sequences.size(); ++index) {
    const Queries& queries = sequences[index];
    const auto cover = [&](int first_head, int end_head) {
      for (std::int64_t row = 0; row < queries.rows(); row += kMostRows) {
        const auto rows = static_cast<int>(std::min<std::int64_t>(kMostRows, queries.rows() - row));
        for (int head = first_head; head < end_head; head += kMostRows / rows) {
          visit(RowBlock{index, &queries, head, std::min(kMostRows / rows, end_head - head), row,
                         rows});
        }
      }
    };
    const int together = order == PageOrder::kByHead ? 1 : heads;
    for (int head = 0; head < heads; head += together) cover(head, head + together);
  }
}

}  // namespace

std::span<const RowBlock> plan_blocks(std::span<const Queries> sequences, int heads,
                                      PageOrder order, Scratch& scratch) {
  std::size_t count = 0;
  for_each_row_block(sequences, heads, order, [&](const RowBlock& /*block*/) { ++count; });
  const std::span<RowBlock> blocks = scratch.span<RowBlock>(count);
  RowBlock* next = blocks.data();
  for_each_row_block(sequences, heads, order, [&](const RowBlock& block) { *next++ = block; });
  return blocks;
}

}  // namespace tightkv::detail
