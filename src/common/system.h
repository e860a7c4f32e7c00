// Everything that the library asks of the operating system.
#pragma once

#include <cstddef>

namespace tightkv::detail::system {

inline constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;

/// `bytes` (a multiple of kHugePageBytes) aligned to a huge page, or null.
void* map(std::size_t bytes, bool huge_pages);
void unmap(void* memory, std::size_t bytes);

/// Gives back the physical pages inside a range from `map`. It stays usable, with any contents.
void discard(void* memory, std::size_t bytes);

/// True in a child of fork(), whose copy of the OpenMP runtime waits for threads that are gone.
bool forked();

/// What both the CPU and the operating system support.
struct CpuFeatures {
  bool scalar = true;
  bool avx2 = false;  // With FMA and F16C.
  bool avx_vnni = false;
  bool avx512 = false;  // F, BW, DQ and VL.
  bool avx512_vnni = false;
  bool neon = false;
  bool neon_dotprod = false;
};

CpuFeatures cpu_features();

}  // namespace tightkv::detail::system
