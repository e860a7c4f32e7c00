#include "kernels/prelude.h"

#if defined(__aarch64__)
namespace tightkv::detail::neon_i8mm {

bool supported() { return system::has_arm_matrix_products(); }

}  // namespace tightkv::detail::neon_i8mm

#if defined(__clang__)
TIGHTKV_BEGIN_TARGET("dotprod,i8mm,bf16")
#else
TIGHTKV_BEGIN_TARGET("arch=armv8.2-a+dotprod+i8mm+bf16")
#endif
namespace tightkv::detail::neon_i8mm {
namespace {

#include "kernels/neon/vector-inl.h"

#include "kernels/neon_dotprod/dot-inl.h"
#include "kernels/neon_i8mm/panel_dot-inl.h"

#include "kernels/generic/kernels-inl.h"

}  // namespace

extern const Kernels kKernels = kTable;

}  // namespace tightkv::detail::neon_i8mm
TIGHTKV_END_TARGET
#endif
