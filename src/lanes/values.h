// Checks on the numbers inside the caller's arrays.
#pragma once

#include <string_view>

#include "kernels/kernels.h"

namespace tightkv::detail {

/// Refuses the first element that is NaN or infinite, or that overflows `storage`.
void check_values(const Kernels& kernels, std::string_view name, const Tensor& tensor,
                  DType storage);

}  // namespace tightkv::detail
