#include "kernels/prelude.h"

#if defined(__aarch64__)
namespace tightkv::detail::neon_dotprod {

bool supported() {
#ifdef __ARM_FEATURE_DOTPROD
  return true;
#else
  return system::has_arm_dot_products();
#endif
}

}  // namespace tightkv::detail::neon_dotprod

#if defined(__clang__)
TIGHTKV_BEGIN_TARGET("dotprod")
#else
TIGHTKV_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
namespace tightkv::detail::neon_dotprod {
namespace {

#include "kernels/neon/vector-inl.h"

#include "kernels/neon_dotprod/dot-inl.h"
#include "kernels/neon_dotprod/panel_dot-inl.h"

#include "kernels/generic/kernels-inl.h"

}  // namespace

extern const Kernels kKernels = kTable;

}  // namespace tightkv::detail::neon_dotprod
TIGHTKV_END_TARGET
#endif
