#pragma once

#include <cmath>
#include <cstddef>

#include "common/scratch.h"
#include "tightkv/options.h"

namespace tightkv::detail {

/// The rotation that moves a query or key, already embedded, by some number of positions.
struct Turn {
  const Rope* rope;
  float* cosines;  // [pairs]
  float* sines;

  static Turn by(const Rope& rope, double positions, Scratch& scratch) {
    const std::size_t pairs = rope.inv_freq.size();
    const Turn turn{&rope, scratch.take<float>(pairs), scratch.take<float>(pairs)};
    for (std::size_t i = 0; i < pairs; ++i) {
      turn.cosines[i] = static_cast<float>(std::cos(positions * rope.inv_freq[i]));
      turn.sines[i] = static_cast<float>(std::sin(positions * rope.inv_freq[i]));
    }
    return turn;
  }

  void apply(float* row) const {
    if (rope->interleaved) return apply<2>(row, row + 1);
    apply<1>(row, row + rope->inv_freq.size());
  }

 private:
  template <std::size_t kStride>
  void apply(float* firsts, float* seconds) const {
    for (std::size_t i = 0; i < rope->inv_freq.size(); ++i) {
      const float x = firsts[i * kStride];
      const float y = seconds[i * kStride];
      firsts[i * kStride] = x * cosines[i] - y * sines[i];
      seconds[i * kStride] = x * sines[i] + y * cosines[i];
    }
  }
};

}  // namespace tightkv::detail
