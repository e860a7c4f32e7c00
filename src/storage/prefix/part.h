// The units in which a prefix is stored.
//
// Positions are cut into steps of a page, which end where the pages of a fresh sequence do. A step
// has a part for the tokens that are kept for good, and one for each size of window: a hit needs
// every step of the first, but only the last few of the others.
#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "lanes/layer_ref.h"

namespace tightkv::detail {

/// Parts are ordered by worth: those that sort last are dropped first.
struct Part {
  enum Kind : std::uint8_t {
    kSealed = 0,  // Compressed, however recent the tokens were, so that any prefix can use it.
    kRecent = 1,  // The same tokens while still exact, for a hit that ends soon after them.
    kWhole = 2,   // No step, but all of a sequence.
  };

  static Part whole(std::int64_t length) { return {kWhole, length, 0, 0}; }

  /// Of its step.
  [[nodiscard]] std::int64_t begin() const {
    return kind == kWhole ? 0 : std::max<std::int64_t>(end - kPageTokens, 0);
  }

  [[nodiscard]] Part as(Kind other) const { return {other, end, window, from}; }

  auto operator<=>(const Part&) const = default;  // NOLINT(modernize-use-nullptr): false alarm.

  Kind kind;
  std::int64_t end;
  std::int64_t window;  // 0: the layers without one, and the sinks of all.
  std::int64_t from;    // `begin()`, or later if the window had freed the start of the step.
};

struct Stretch {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] bool empty() const { return begin >= end; }
};

/// The positions of one layer that a step's part holds.
inline Stretch stretch_of(const Part& part, const LayerConfig& config) {
  if (config.window == 0) return part.window == 0 ? Stretch{part.from, part.end} : Stretch{};
  if (part.window == 0) return {part.from, std::min(part.end, config.sinks)};
  if (part.window == config.window) return {std::max(part.from, config.sinks), part.end};
  return {};
}

/// Where a cache's steps end, and what parts they have.
struct Steps {
  explicit Steps(std::span<const LayerConfig> layers);

  /// The end of the last step that fits in `length` tokens; 0 if none does.
  [[nodiscard]] std::int64_t last_end(std::int64_t length) const {
    return length < first_end ? 0 : length - (length - first_end) % kPageTokens;
  }

  /// A step's sealed part.
  static Part full(std::int64_t end, std::int64_t window) {
    Part part{Part::kSealed, end, window, 0};
    part.from = part.begin();
    return part;
  }

  /// The same from where a window starts when a hit ends on a step, if that is inside this one.
  static std::optional<Part> edge(std::int64_t end, std::int64_t window) {
    const Part part{Part::kSealed, end, window, end - window % kPageTokens};
    return part.from > part.begin() && part.from < end ? std::optional(part) : std::nullopt;
  }

  std::int64_t first_end;
  std::vector<std::int64_t> windows;  // Ascending, from 0.
  std::int64_t recent = 0;            // The most of any layer that seals.
};

}  // namespace tightkv::detail
