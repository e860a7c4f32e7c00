// The tests replace the global operator new, to count allocations and to make them fail.
#pragma once

#include <atomic>
#include <cstdint>
#include <limits>

namespace tightkv::test {

inline std::atomic<std::int64_t> allocations{0};
inline std::atomic<std::int64_t> live_allocations{0};

/// The allocation that makes `allocations` equal to this throws.
inline std::atomic<std::int64_t> failing_allocation{-1};

inline constexpr std::int64_t kNever = std::numeric_limits<std::int64_t>::max();

/// The same, but every later one throws too.
inline std::atomic<std::int64_t> exhausted_from{kNever};

// The thread sanitizer insists on its own.
#ifdef TIGHTKV_KEEP_OPERATOR_NEW
inline constexpr bool kAllocationsAreHooked = false;
#else
inline constexpr bool kAllocationsAreHooked = true;
#endif

}  // namespace tightkv::test
