#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>

#include "common/scratch.h"

namespace tightkv::detail {

/// Softmax attention over some of the tokens, for several query rows. With weights
/// w = 2^(logit - reference), `sum` adds up w and `out` adds up w * value. Pages, threads and sink
/// logits all combine through it.
struct SoftmaxState {
  /// The reference of a row that has seen nothing. Finite, so that differences are never NaN.
  static constexpr float kEmpty = std::numeric_limits<float>::lowest();

  int rows = 0;
  int width = 0;
  float* reference = nullptr;  // [rows], near the largest logit
  float* sum = nullptr;        // [rows]
  float* out = nullptr;        // [rows][width]

  static SoftmaxState uncleared(Scratch& scratch, int rows, int width) {
    return {rows, width, scratch.take<float>(rows), scratch.take<float>(rows),
            scratch.take<float>(static_cast<std::size_t>(rows) * width)};
  }

  static SoftmaxState empty(Scratch& scratch, int rows, int width) {
    const SoftmaxState state = uncleared(scratch, rows, width);
    state.clear();
    return state;
  }

  void clear() const {
    std::fill_n(reference, rows, kEmpty);
    std::fill_n(sum, rows, 0.0F);
    std::fill(out, out_row(rows), 0.0F);
  }

  [[nodiscard]] float* out_row(int row) const { return out + std::ptrdiff_t{row} * width; }

  /// The logarithm of the row's sum of 2^logit.
  [[nodiscard]] float log_sum(int row) const { return reference[row] + std::log2(sum[row]); }

  /// Makes the reference at least `logit`, and returns the weight that `logit` then has.
  [[nodiscard]] float make_room(int row, float logit) const {
    if (logit <= reference[row]) return std::exp2(logit - reference[row]);
    const float shrink = std::exp2(reference[row] - logit);
    reference[row] = logit;
    sum[row] *= shrink;
    float* values = out_row(row);
    for (int i = 0; i < width; ++i) values[i] *= shrink;
    return 1;
  }

  void merge(const SoftmaxState& other) const {
    for (int row = 0; row < rows; ++row) {
      const float weight = make_room(row, other.reference[row]);
      sum[row] += weight * other.sum[row];
      float* values = out_row(row);
      const float* more = other.out_row(row);
      for (int i = 0; i < width; ++i) values[i] += weight * more[i];
    }
  }
};

}  // namespace tightkv::detail
