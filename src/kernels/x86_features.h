// What both an x86 CPU and the operating system support. The builtin checks that the system saves
// the wide registers, but older compilers have no name in it for F16C and AVX-VNNI.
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

/// With FMA and F16C.
inline bool has_avx2() {
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         (cpuid(1, 0).ecx & bit_F16C) != 0;
}

inline bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

/// On AMD's cores a product of bfloat16 pairs takes as long as one of floats. Intel's take at least
/// twice as long, which gains nothing.
inline bool has_fast_bfloat16() {
  static const bool fast = __builtin_cpu_is("amd") && (cpuid(7, 1).eax & bit_AVX512BF16) != 0;
  return fast;
}

}  // namespace tightkv::detail::x86
