// The second moments of a lane's rotated queries: a symmetric [width][width] matrix of float16,
// stored row after row, each from the last multiple of 16 at or before its diagonal.
#pragma once

#include <cstddef>

namespace tightkv::detail {

inline constexpr int kMomentsStep = 16;

constexpr int moments_first_column(int row) { return row / kMomentsStep * kMomentsStep; }

/// Where a row starts, in elements. With `row` = `width`, the size of the matrix.
constexpr std::ptrdiff_t moments_offset(int width, int row) {
  const std::ptrdiff_t band = moments_first_column(row);
  return band * width - band * (band - kMomentsStep) / 2 + (row - band) * (width - band);
}

}  // namespace tightkv::detail
