#include "kernels/prelude.h"

#if defined(__x86_64__)
namespace tightkv::detail::avx512_vnni {

bool supported() { return x86::has_avx512() && (x86::cpuid(7, 0).ecx & bit_AVX512VNNI) != 0; }

}  // namespace tightkv::detail::avx512_vnni

TIGHTKV_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
namespace tightkv::detail::avx512_vnni {
namespace {

#include "kernels/avx512/vector-inl.h"

#include "kernels/avx512_vnni/dot-inl.h"

#include "kernels/generic/kernels-inl.h"

}  // namespace

extern const Kernels kKernels = kTable;

}  // namespace tightkv::detail::avx512_vnni
TIGHTKV_END_TARGET
#endif
