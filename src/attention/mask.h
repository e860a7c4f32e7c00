// Which tokens a query sees. It is always one run of positions, and on a layer with a window a
// second one, among the sinks.
#pragma once

#include <algorithm>
#include <cstdint>

namespace tightkv::detail {

/// Both ends are included. It is empty if `oldest` is the greater.
struct Sight {
  std::int64_t oldest = 0;
  std::int64_t newest = 0;
};

/// The rules of one call. Under each of them, neither end of a sight falls as `position` rises.
struct Mask {
  std::int64_t window = 0;  // 0 for none.
  std::int64_t sinks = 0;   // They escape the window, but not the chunk.
  std::int64_t chunk = 0;   // A query sees only its own stretch of so many positions; 0 for none.
  bool causal = true;       // If not, the call's own tokens all see each other.

  /// For the query at `position`, in a call whose own tokens are at [start, stop).
  [[nodiscard]] Sight sight(std::int64_t position, std::int64_t start, std::int64_t stop) const {
    Sight seen{0, causal ? position : stop - 1};
    if (window != 0) {
      const std::int64_t edge = position - window + 1;
      seen.oldest = std::max(sinks, causal ? edge : std::min(edge, start));
    }
    if (chunk == 0) return seen;
    return {std::max(seen.oldest, chunk_start(position)),
            std::min(seen.newest, chunk_start(position) + chunk - 1)};
  }

  [[nodiscard]] bool sets_sinks_apart() const { return window != 0 && sinks != 0; }

  /// The second run, if the sinks are set apart.
  [[nodiscard]] Sight sinks_sight(std::int64_t position, std::int64_t start,
                                  std::int64_t stop) const {
    return {chunk_start(position), std::min(sinks - 1, sight(position, start, stop).newest)};
  }

 private:
  [[nodiscard]] std::int64_t chunk_start(std::int64_t position) const {
    return chunk == 0 ? 0 : position - position % chunk;
  }
};

}  // namespace tightkv::detail
