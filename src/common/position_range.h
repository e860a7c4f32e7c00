#pragma once

#include <algorithm>
#include <cstdint>

namespace tightkv::detail {

/// The positions from `start` up to `stop`.
struct PositionRange {
  std::int64_t start = 0;
  std::int64_t stop = 0;

  [[nodiscard]] std::int64_t size() const { return stop - start; }

  /// Where a position lands once the range is closed up. Those within it land on `start`.
  [[nodiscard]] std::int64_t closed(std::int64_t position) const {
    return position - std::clamp<std::int64_t>(position - start, 0, size());
  }
};

}  // namespace tightkv::detail
