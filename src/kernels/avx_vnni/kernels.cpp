#include "kernels/prelude.h"

#if defined(__x86_64__)
namespace tightkv::detail::avx_vnni {

bool supported() { return x86::has_avx2() && (x86::cpuid(7, 1).eax & bit_AVXVNNI) != 0; }

}  // namespace tightkv::detail::avx_vnni

TIGHTKV_BEGIN_TARGET("avx2,fma,f16c,avxvnni")
namespace tightkv::detail::avx_vnni {
namespace {

#include "kernels/avx2/vector-inl.h"

#include "kernels/avx_vnni/dot-inl.h"

#include "kernels/generic/kernels-inl.h"

}  // namespace

extern const Kernels kKernels = kTable;

}  // namespace tightkv::detail::avx_vnni
TIGHTKV_END_TARGET
#endif
