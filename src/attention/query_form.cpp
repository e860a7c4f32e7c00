#include "attention/query_form.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "formats/rotation.h"

namespace tightkv::detail {

void hadamard(std::span<float> numbers, int size) {
  if (size == 0) return;
  const float norm = 1 / std::sqrt(static_cast<float>(size));
  for (std::size_t i = 0; i < numbers.size(); i += 4) {
    float* x = &numbers[i];
    const std::array pairs{x[0] + x[1], x[0] - x[1], x[2] + x[3], x[2] - x[3]};
    x[0] = (pairs[0] + pairs[2]) * norm;
    x[1] = (pairs[1] + pairs[3]) * norm;
    x[2] = (pairs[0] - pairs[2]) * norm;
    x[3] = (pairs[1] - pairs[3]) * norm;
  }
  for (std::size_t half = 4; half < static_cast<std::size_t>(size); half *= 2) {
    for (std::size_t first = 0; first < numbers.size(); first += 2 * half) {
      float* __restrict low = &numbers[first];
      float* __restrict high = low + half;
      for (std::size_t i = 0; i < half; ++i)
        high[i] = std::exchange(low[i], low[i] + high[i]) - high[i];
    }
  }
}

void QueryForm::undo(std::span<float> query) const {
  hadamard(query, mixed);
  if (latent_first == 0) return;
  std::array<float, kMaxHeadDim> given;
  std::copy(query.begin(), query.end(), given.begin());
  std::rotate_copy(given.data(), given.data() + latent_first, given.data() + query.size(),
                   query.begin());
}

}  // namespace tightkv::detail
