#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <span>

namespace tightkv::detail {

/// In double, where no float's square overflows.
template <class T>
double dot(std::span<const float> a, std::span<const T> b) {
  constexpr std::size_t kChains = 8;  // Independent sums, which the compiler can vectorize.
  std::array<double, kChains> sums{};
  std::size_t i = 0;
  for (; i + kChains <= a.size(); i += kChains) {
    for (std::size_t j = 0; j < kChains; ++j) sums[j] += static_cast<double>(a[i + j]) * b[i + j];
  }
  double total = 0;
  for (; i < a.size(); ++i) total += static_cast<double>(a[i]) * b[i];
  for (const double sum : sums) total += sum;
  return total;
}

inline double norm(std::span<const float> row) { return std::sqrt(dot(row, row)); }

}  // namespace tightkv::detail
