// The rotation that spreads a token's energy evenly over its channels: flip signs, then apply the
// orthonormal Walsh-Hadamard transform to the first `rotation_block(width)` channels. If that is
// not all of them, do the same, with the second row of signs, to the last so many.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace tightkv::detail {

inline constexpr int kMaxHeadDim = 1024;

constexpr int rotation_block(int width) {
  return static_cast<int>(std::bit_floor(static_cast<unsigned>(width)));
}

/// Part of the storage format: the top bit of successive states of a 64-bit congruential generator.
/// The seed is one under which a constant token, a common input, quantizes well at the usual
/// widths.
alignas(64) inline constexpr auto kRotationSigns = [] {
  std::array<std::array<float, kMaxHeadDim>, 2> signs{};
  std::uint64_t state = 5919;
  for (auto& row : signs) {
    for (float& sign : row) {
      state = state * 6364136223846793005ULL + 1442695040888963407ULL;
      sign = (state >> 63) != 0 ? -1.0F : 1.0F;
    }
  }
  return signs;
}();

}  // namespace tightkv::detail
