// The two 8-bit float types of the OCP specification.
#pragma once

#include <bit>
#include <cstdint>

namespace tightkv::detail {

struct Float8 {
  static constexpr std::uint32_t kNaN = 0x7f;

  int mantissa_bits;
  int bias;
  float largest;

  /// The low bits of a float's mantissa that are rounded away.
  [[nodiscard]] constexpr int dropped_bits() const { return 23 - mantissa_bits; }

  /// Turns a float's exponent into this type's, when taken from its bits.
  [[nodiscard]] constexpr std::uint32_t rebias() const { return (127U - bias) << 23; }

  [[nodiscard]] constexpr float least_normal() const {
    return std::bit_cast<float>(rebias() + (1U << 23));
  }

  /// Floats near it are as far apart as subnormals are, so adding it does their rounding.
  [[nodiscard]] constexpr float subnormal_rounder() const {
    return least_normal() * static_cast<float>(1U << dropped_bits());
  }

  /// Clamps to the finite range, and rounds to nearest, ties to even.
  [[nodiscard]] constexpr std::uint8_t encode(float value) const {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t sign = (bits >> 24) & 0x80U;
    if ((bits & 0x7fffffffU) > 0x7f800000U) return sign | kNaN;
    auto magnitude = std::bit_cast<float>(bits & 0x7fffffffU);
    if (magnitude > largest) magnitude = largest;
    if (magnitude < least_normal()) {
      return sign | (std::bit_cast<std::uint32_t>(magnitude + subnormal_rounder()) & 0x7fU);
    }
    const std::uint32_t rebased = std::bit_cast<std::uint32_t>(magnitude) - rebias();
    const int shift = dropped_bits();
    return sign | ((rebased + (1U << (shift - 1)) - 1 + ((rebased >> shift) & 1U)) >> shift);
  }
};

inline constexpr Float8 kE4M3{3, 7, 448};
inline constexpr Float8 kE5M2{2, 15, 57344};

}  // namespace tightkv::detail
