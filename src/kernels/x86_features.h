// What both an x86 CPU and the operating system support. GCC 12's __builtin_cpu_supports finds no
// feature at all on a CPU that is neither Intel's nor AMD's, so the CPU itself is asked.
#pragma once

#include <cpuid.h>

namespace tightkv::detail::x86 {

struct Registers {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

inline Registers cpuid(unsigned leaf, unsigned subleaf) {
  Registers r;
  __get_cpuid_count(leaf, subleaf, &r.eax, &r.ebx, &r.ecx, &r.edx);
  return r;
}

inline bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

/// Whether the system saves those parts of the registers, given as bits of XCR0.
inline bool system_saves(unsigned parts) {
  if (!has_all(cpuid(1, 0).ecx, bit_OSXSAVE)) return false;
  Registers r;
  asm volatile("xgetbv" : "=a"(r.eax), "=d"(r.edx) : "c"(0));
  return has_all(r.eax, parts);
}

/// With FMA and F16C.
inline bool has_avx2() {
  constexpr unsigned kXmmAndYmm = 0x06;
  return has_all(cpuid(1, 0).ecx, bit_AVX | bit_FMA | bit_F16C) &&
         has_all(cpuid(7, 0).ebx, bit_AVX2) && system_saves(kXmmAndYmm);
}

inline bool has_avx512() {
  constexpr unsigned kMasksAndZmm = 0xE0;
  return has_avx2() && system_saves(kMasksAndZmm) &&
         has_all(cpuid(7, 0).ebx, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
}

/// On AMD's cores a product of bfloat16 pairs takes as long as one of floats. Intel's take at least
/// twice as long, which gains nothing.
inline bool has_fast_bfloat16() {
  static const bool fast =
      cpuid(0, 0).ebx == signature_AMD_ebx && has_all(cpuid(7, 1).eax, bit_AVX512BF16);
  return fast;
}

}  // namespace tightkv::detail::x86
