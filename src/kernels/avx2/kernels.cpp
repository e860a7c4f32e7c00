#include "kernels/prelude.h"

#if defined(__x86_64__)
namespace tightkv::detail::avx2 {

bool supported() { return x86::has_avx2(); }

}  // namespace tightkv::detail::avx2

TIGHTKV_BEGIN_TARGET("avx2,fma,f16c")
namespace tightkv::detail::avx2 {
namespace {

#include "kernels/avx2/vector-inl.h"

#include "kernels/avx2/dot-inl.h"

#include "kernels/generic/kernels-inl.h"

}  // namespace

extern const Kernels kKernels = kTable;

}  // namespace tightkv::detail::avx2
TIGHTKV_END_TARGET
#endif
