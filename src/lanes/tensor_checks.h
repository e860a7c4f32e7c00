// Checks on the shapes and strides of the caller's arrays.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "tightkv/tensor.h"

namespace tightkv::detail {

inline Tensor as_input(const MutableTensor& tensor) {
  return {tensor.data, tensor.dtype, tensor.shape, tensor.strides};
}

/// Refuses another shape, an unknown type, a null pointer, and extents that overflow.
/// `axes` says what the shape means, such as "[tokens, kv_heads, head_dim]".
void check_input(std::string_view name, const Tensor& tensor,
                 const std::array<std::int64_t, 3>& shape, std::string_view axes);

/// The same, and refuses elements that share memory.
void check_output(std::string_view name, const MutableTensor& tensor,
                  const std::array<std::int64_t, 3>& shape, std::string_view axes);

/// Whether the spans of memory of two checked tensors meet.
bool may_overlap(const Tensor& a, const Tensor& b);

}  // namespace tightkv::detail
