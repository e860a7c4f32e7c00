// The tests replace the global operator new, to count allocations and to make them fail.
#pragma once

#include <atomic>
#include <cstdint>

namespace tightkv::test {

inline std::atomic<std::int64_t> allocations{0};
inline std::atomic<std::int64_t> live_allocations{0};

/// The allocation that makes `allocations` equal to this throws.
inline std::atomic<std::int64_t> failing_allocation{-1};

inline bool allocations_are_hooked() {
  const std::int64_t before = allocations;
  ::operator delete(::operator new(1));
  return allocations != before;
}

}  // namespace tightkv::test
