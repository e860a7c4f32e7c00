#pragma once

#include <array>
#include <cstdint>

namespace tightkv {

enum class DType : std::uint8_t { kFloat32, kFloat16, kBFloat16 };

/// A borrowed array of shape [tokens, heads, dim]. Strides count elements, and may be negative or,
/// in an input, zero.
template <class Void>
struct BasicTensor {
  Void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::array<std::int64_t, 3> shape{};
  std::array<std::int64_t, 3> strides{};

  static BasicTensor contiguous(Void* data, DType dtype, std::int64_t tokens, std::int64_t heads,
                                std::int64_t dim) {
    return {data, dtype, {tokens, heads, dim}, {heads * dim, dim, 1}};
  }
};

using Tensor = BasicTensor<const void>;
using MutableTensor = BasicTensor<void>;

}  // namespace tightkv
