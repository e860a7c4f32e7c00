#include "kernels/prelude.h"

#if defined(__x86_64__)
namespace tightkv::detail::avx512 {

bool supported() { return x86::has_avx512(); }

}  // namespace tightkv::detail::avx512

TIGHTKV_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")
namespace tightkv::detail::avx512 {
namespace {

#include "kernels/avx512/vector-inl.h"

#include "kernels/avx512/dot-inl.h"

#include "kernels/generic/kernels-inl.h"

}  // namespace

extern const Kernels kKernels = kTable;

}  // namespace tightkv::detail::avx512
TIGHTKV_END_TARGET
#endif
