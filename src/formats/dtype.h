// The three float types, and scalar conversions between them.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "tightkv/tensor.h"

namespace tightkv::detail {

struct NamedDType {
  std::string_view name;
  DType dtype;
};

inline constexpr std::array<NamedDType, 3> kDTypes{
    {{"float32", DType::kFloat32}, {"float16", DType::kFloat16}, {"bfloat16", DType::kBFloat16}}};

constexpr int size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

std::string_view name_of(DType dtype);

/// A float's bits without the sign. It orders magnitudes, with infinity and NaN above the rest.
using Magnitude = std::uint32_t;

/// The least magnitude that rounds to infinity in `dtype`.
constexpr Magnitude overflow_of(DType dtype) {
  if (dtype == DType::kFloat16) return std::bit_cast<Magnitude>(65520.0F);
  return dtype == DType::kBFloat16 ? 0x7f7f8000 : 0x7f800000;
}

constexpr float from_float16(std::uint16_t half) {
  const std::uint32_t sign = (half & 0x8000U) << 16;
  const std::uint32_t rest = half & 0x7fffU;
  std::uint32_t bits = (rest << 13) + ((127 - 15) << 23);
  if (rest >= 0x7c00) bits |= 0x7f800000;
  if (rest < 0x0400) bits = std::bit_cast<std::uint32_t>(static_cast<float>(rest) * 0x1p-24F);
  return std::bit_cast<float>(sign | bits);
}

/// Rounds to nearest, ties to even.
constexpr std::uint16_t to_float16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t sign = (bits >> 16) & 0x8000U;
  const Magnitude magnitude = bits & 0x7fffffffU;
  if (magnitude > overflow_of(DType::kFloat32)) return sign | 0x7e00U;
  if (magnitude >= overflow_of(DType::kFloat16)) return sign | 0x7c00U;
  if (magnitude < std::bit_cast<Magnitude>(0x1p-14F)) {
    // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition does the rounding.
    return sign | (std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) & 0x7ffU);
  }
  const std::uint32_t rebased = magnitude - ((127 - 15) << 23);
  return sign | ((rebased + 0xfff + ((rebased >> 13) & 1)) >> 13);
}

/// The address of one row, `tensor[token][head]`.
template <class Void>
auto* row_of(const BasicTensor<Void>& tensor, std::int64_t token, std::int64_t head) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  return static_cast<Byte*>(tensor.data) +
         (token * tensor.strides[0] + head * tensor.strides[1]) * size_of(tensor.dtype);
}

/// `tensor[first : first + tokens]`
template <class Void>
BasicTensor<Void> slice_of(BasicTensor<Void> tensor, std::int64_t first, std::int64_t tokens) {
  if (tokens > 0) tensor.data = row_of(tensor, first, 0);
  tensor.shape[0] = tokens;
  return tensor;
}

}  // namespace tightkv::detail
