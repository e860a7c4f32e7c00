#include "kernels/prelude.h"

#if defined(__aarch64__)
namespace tightkv::detail::neon {
namespace {

#include "kernels/neon/vector-inl.h"

#include "kernels/neon/dot-inl.h"

#include "kernels/generic/kernels-inl.h"

}  // namespace

bool supported() { return true; }

extern const Kernels kKernels = kTable;

}  // namespace tightkv::detail::neon
#endif
