#include "kernels/prelude.h"

namespace tightkv::detail::scalar {
namespace {

#include "kernels/scalar/vector-inl.h"

#include "kernels/scalar/dot-inl.h"

#include "kernels/generic/kernels-inl.h"

}  // namespace

bool supported() { return true; }

extern const Kernels kKernels = kTable;

}  // namespace tightkv::detail::scalar
