#include "common/system.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>

#include "common/arithmetic.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace tightkv::detail::system {
namespace {

std::atomic<bool> in_forked_child{false};

[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; });

std::size_t distance_to_multiple(const void* memory, std::size_t alignment) {
  const auto address = reinterpret_cast<std::uintptr_t>(memory);
  return round_up(address, alignment) - address;
}

}  // namespace

void* map(std::size_t bytes, [[maybe_unused]] bool huge_pages) {
  void* mapped = mmap(nullptr, bytes + kHugePageBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const std::size_t before = distance_to_multiple(mapped, kHugePageBytes);
  std::byte* aligned = static_cast<std::byte*>(mapped) + before;
  if (before != 0) munmap(mapped, before);
  munmap(aligned + bytes, kHugePageBytes - before);
#ifdef MADV_HUGEPAGE
  if (huge_pages) madvise(aligned, bytes, MADV_HUGEPAGE);
#endif
  return aligned;
}

void unmap(void* memory, std::size_t bytes) { munmap(memory, bytes); }

void discard(void* memory, std::size_t bytes) {
  static const auto page_bytes = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t before = distance_to_multiple(memory, page_bytes);
  if (bytes < before + page_bytes) return;
  madvise(static_cast<std::byte*>(memory) + before, (bytes - before) / page_bytes * page_bytes,
          MADV_DONTNEED);
}

bool forked() { return in_forked_child.load(std::memory_order_relaxed); }

CpuFeatures cpu_features() {
  CpuFeatures features;
#if defined(__x86_64__)
  // The builtin also checks that the system saves the wide registers. Older compilers have no name
  // in it for F16C and AVX-VNNI.
  __builtin_cpu_init();
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & (1U << 29)) != 0;
  const bool vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax & (1U << 4)) != 0;
  features.avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c;
  features.avx_vnni = features.avx2 && vnni;
  features.avx512 = features.avx2 && __builtin_cpu_supports("avx512f") &&
                    __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                    __builtin_cpu_supports("avx512vl");
  features.avx512_vnni = features.avx512 && __builtin_cpu_supports("avx512vnni");
#elif defined(__aarch64__)
  features.neon = true;
#if defined(__linux__)
  features.neon_dotprod = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__ARM_FEATURE_DOTPROD)
  features.neon_dotprod = true;
#endif
#endif
  return features;
}

}  // namespace tightkv::detail::system
