// A balanced page divides each key channel by a factor before it is rotated, and queries are
// multiplied by the same. A factor is a signed byte: a float with four bits of fraction.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>

namespace tightkv::detail {

/// The bits of a factor's float32 are `kBalanceBias + (byte << kBalanceShift)`. It runs from 1 to
/// almost 2^16, so that dividing never overflows a key.
inline constexpr int kBalanceShift = 19;
inline constexpr std::int32_t kBalanceBias = 135 << 23;

constexpr float balance_factor(std::int8_t byte) {
  return std::bit_cast<float>(kBalanceBias + byte * (1 << kBalanceShift));
}

/// The nearest to `factor`, which is positive.
constexpr std::int8_t balance_byte(float factor) {
  const std::int32_t bits = std::bit_cast<std::int32_t>(factor) + (1 << (kBalanceShift - 1));
  return static_cast<std::int8_t>(std::clamp((bits - kBalanceBias) >> kBalanceShift, -128, 127));
}

/// Null stands for no balance. 8 divides `width`.
inline bool same_balance(const std::int8_t* a, const std::int8_t* b, int width) {
  if (a == nullptr || b == nullptr) return a == b;
  bool same = true;
  for (int i = 0; i < width; i += 8) same &= std::memcmp(a + i, b + i, 8) == 0;
  return same;
}

}  // namespace tightkv::detail
