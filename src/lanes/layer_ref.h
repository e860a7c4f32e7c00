// What the operations on one layer of one sequence work with.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "attention/query_form.h"
#include "common/executor.h"
#include "common/position_range.h"
#include "kernels/kernels.h"
#include "paging/lane.h"
#include "paging/pool.h"
#include "tightkv/options.h"

namespace tightkv::detail {

/// LayerOptions, checked and with the defaults filled in.
struct LayerConfig {
  int index = 0;
  int heads = 0;
  LaneFormat format;
  std::int64_t recent = 0;
  std::int64_t sinks = 0;
  std::int64_t window = 0;  // 0 for none.
  std::optional<Rope> rope;
  bool shift_sinks = false;
  bool skip_values = false;
  bool scored = false;       // That of a new layer.
  double working_set = 0;    // 0 for none.
  bool files_pages = false;  // Those outside the working set leave memory.
  QueryForm query_form{};

  /// Null unless the layer is known to embed positions in its keys.
  [[nodiscard]] const Rope* rotary() const {
    return rope && !rope->inv_freq.empty() ? &*rope : nullptr;
  }

  /// The query moments grow as the square of the width, and their factoring as the cube.
  [[nodiscard]] bool rounds_by_queries() const {
    return format.keys.gaussian_step != 0 && format.keys.width <= 256;
  }

  /// The oldest position, sinks aside, that the query at `position` sees.
  [[nodiscard]] std::int64_t oldest_seen(std::int64_t position) const {
    return std::max(sinks, window == 0 ? 0 : position - window + 1);
  }
};

struct Runtime {
  Pool pool;
  const Kernels& kernels;
  Executor executor;
};

struct LayerRef {
  Runtime& runtime;
  const LayerConfig& config;
  Layer& layer;
};

/// Indices into a lane's pages.
struct PageRange {
  std::size_t begin = 0;
  std::size_t end = 0;

  [[nodiscard]] std::size_t size() const { return end - begin; }
};

/// The index of the first page that holds `position` or a later one.
inline std::size_t page_reaching(const Lane& lane, std::int64_t position) {
  return std::partition_point(lane.pages.begin(), lane.pages.end(),
                              [&](const Page& page) { return page.last < position; }) -
         lane.pages.begin();
}

/// How many pages start before `position`.
inline std::size_t pages_before(const Lane& lane, std::int64_t position) {
  return std::partition_point(lane.pages.begin(), lane.pages.end(),
                              [&](const Page& page) { return page.first < position; }) -
         lane.pages.begin();
}

/// The turn that new tokens take. By going on with the last page's, a stream that keeps closing
/// gaps near its start needs one turned query for all its pages, not one for each.
inline std::int32_t newest_turn(const Lane& lane) {
  return lane.pages.empty() ? 0 : lane.pages.back().turn;
}

/// Calls `visit(page, begin, end)` for each page's slots that hold positions of `range`, if any.
template <class Visit>
void for_each_slot_range(const LaneFormat& format, const Lane& lane, const PositionRange& range,
                         const Visit& visit) {
  const std::size_t end = pages_before(lane, range.stop);
  for (std::size_t i = page_reaching(lane, range.start); i < end; ++i) {
    const PageView page(format, lane.pages[i]);
    const int from = page.slot_reaching(range.start);
    const int to = page.slot_reaching(range.stop);
    if (from < to) visit(page, from, to);
  }
}

inline std::int64_t count_held(const LaneFormat& format, const Lane& lane,
                               const PositionRange& range) {
  std::int64_t held = 0;
  for_each_slot_range(format, lane, range,
                      [&](const PageView& /*page*/, int from, int to) { held += to - from; });
  return held;
}

/// Puts `entries` in the place of a range of pages that is under edit. All or nothing.
inline void replace_pages(Lane& lane, const PageRange& range, std::span<const Page> entries) {
  const auto at = [&](std::size_t index) {
    return lane.pages.begin() + static_cast<std::ptrdiff_t>(index);
  };
  lane.pages.insert(at(range.end), entries.begin(), entries.end());
  lane.pages.erase(at(range.begin), at(range.end));
}

/// A page and its bytes, before it joins a lane.
struct NewPage {
  NewPage(Pool& pool, const LaneFormat& format, const Page& shape, bool zeroed)
      : block(zeroed ? pool.allocate_zeroed(PageLayout(format, shape).bytes)
                     : pool.allocate(PageLayout(format, shape).bytes)),
        page(shape) {
    page.data = block.get();
  }

  /// Call once a lane lists `page`.
  void hand_over() { static_cast<void>(block.release()); }

  /// Takes the place of one of a lane's pages.
  void replace(Page& old, Pool& pool) {
    pool.retire(old.data);
    old = page;
    hand_over();
  }

  Pool::NewBlock block;
  Page page;
};

}  // namespace tightkv::detail
