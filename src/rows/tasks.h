// Rows hold all of a token's heads side by side. So a task takes a range of positions in every
// head, and is done with those rows while they are in the processor's cache.
#pragma once

#include <cstdint>
#include <span>

#include "common/prefetch.h"
#include "lanes/layer_ref.h"

namespace tightkv::detail {

inline constexpr std::int64_t kPositionsPerTask = 4 * kPageTokens;

/// Heads would cross the rows in an order that no prefetcher follows.
inline void prefetch_rows(std::span<const std::uint16_t* const> rows, std::size_t row_size) {
  for (const std::uint16_t* row : rows) prefetch(row, sizeof(*row) * row_size);
}

/// One side of every page that starts in the range, in all heads.
inline void prefetch_pages(const LayerRef& ref, Side side, const PositionRange& range) {
  for (const Lane& lane : ref.layer.lanes) {
    for (std::size_t i = pages_before(lane, range.start);
         i < lane.pages.size() && lane.pages[i].first < range.stop; ++i) {
      if (lane.pages[i].filed || (i != 0 && lane.pages[i].data == lane.pages[i - 1].data)) continue;
      const PageLayout layout(ref.config.format, lane.pages[i]);
      const std::size_t start = side == Side::kKeys ? 0 : layout.keys.end;
      prefetch(lane.pages[i].data + start,
               (side == Side::kKeys ? layout.keys.end : layout.bytes) - start);
    }
  }
}

/// The parts of a range, which end where the pages of an unedited lane do.
class TaskRanges {
 public:
  TaskRanges(const LayerConfig& config, const PositionRange& range)
      : range_(range), origin_(range.start - (range.start - config.sinks) % kPositionsPerTask) {}

  [[nodiscard]] std::size_t count() const {
    return std::max<std::int64_t>(ceil_div(range_.stop - origin_, kPositionsPerTask), 1);
  }

  [[nodiscard]] PositionRange operator[](std::size_t index) const {
    const std::int64_t start = origin_ + static_cast<std::int64_t>(index) * kPositionsPerTask;
    return {index == 0 ? range_.start : start, std::min(start + kPositionsPerTask, range_.stop)};
  }

 private:
  PositionRange range_;
  std::int64_t origin_;
};

/// Calls `visit(entries)` for each run of entries with ascending slots of one block, if it starts
/// in `range`, or with `from_before`, if it reaches into it.
template <class Visit>
void for_each_block_in(const Lane& lane, const PositionRange& range, bool from_before,
                       const Visit& visit) {
  const std::span<const Page> pages = lane.pages;
  const auto continues = [&](std::size_t i) {
    return i != 0 && i < pages.size() && pages[i].data == pages[i - 1].data &&
           pages[i].start >= pages[i - 1].stop();
  };
  std::size_t begin = page_reaching(lane, range.start);
  while (continues(begin)) --begin;
  for (std::size_t end = begin + 1; begin < pages.size() && pages[begin].first < range.stop;
       begin = end++) {
    while (continues(end)) ++end;
    if (from_before || pages[begin].first >= range.start) visit(pages.subspan(begin, end - begin));
  }
}

}  // namespace tightkv::detail
