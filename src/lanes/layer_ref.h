// What the operations on one layer of one sequence work with.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "common/executor.h"
#include "kernels/kernels.h"
#include "paging/lane.h"
#include "paging/pool.h"
#include "tightkv/options.h"

namespace tightkv::detail {

/// LayerOptions, checked and with the defaults filled in.
struct LayerConfig {
  int heads = 0;
  LaneFormat format;
  std::int64_t recent = 0;
  std::int64_t sinks = 0;
  std::int64_t window = 0;  // 0 for none.
  std::optional<Rope> rope;
  bool shift_sinks = false;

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
