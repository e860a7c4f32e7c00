#pragma once

#include <cstdint>
#include <limits>

namespace tightkv::detail {

/// Positions are stored in 32 bits.
inline constexpr std::int64_t kMaxLength = std::numeric_limits<std::int32_t>::max();

inline constexpr int kMaxLayers = 1 << 12;
inline constexpr int kMaxHeads = 1 << 12;
inline constexpr int kMaxThreads = 1 << 10;
inline constexpr int kMaxSummaries = 1 << 10;  // Of a lane.

/// A snapshot's header has room for this and the other settings.
inline constexpr std::int64_t kMaxIdentityBytes = 4'000'000;

}  // namespace tightkv::detail
