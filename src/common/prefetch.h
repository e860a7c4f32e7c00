#pragma once

#include <cstddef>

namespace tightkv::detail {

/// Brings memory into the processor's cache, in order, for code that will cross it in another.
/// It reads, since a processor may drop the hints of a long burst.
inline void prefetch(const void* memory, std::size_t bytes) {
  constexpr std::size_t kCacheLine = 64;
  for (std::size_t at = 0; at < bytes; at += kCacheLine)
    static_cast<void>(static_cast<const volatile char*>(memory)[at]);
}

}  // namespace tightkv::detail
