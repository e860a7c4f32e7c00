#pragma once

#include <cstdint>
#include <type_traits>

namespace tightkv::detail {

template <class T>
constexpr T ceil_div(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T value, std::type_identity_t<T> multiple) {
  return ceil_div(value, multiple) * multiple;
}

/// The fraction of `index` times the golden ratio, in units of 2^-32. Those of any run of indices
/// are spread almost evenly.
constexpr std::uint32_t golden_fraction(std::int64_t index) {
  return static_cast<std::uint32_t>(index) * 2654435769U;
}

}  // namespace tightkv::detail
