#include "eviction/clusters.h"

#include <numeric>

namespace tightkv::detail {

Clusters::Clusters(const Kernels& kernels, std::span<const float> points,
                   std::span<const double> weights, int most)
    : kernels_(kernels),
      dim_(points.size() / weights.size()),
      columns_(round_up(most, kCapacityStep)),
      centres_(dim_ * columns_),
      biases_(columns_) {
  constexpr int kRounds = 4;
  // The first centres are points at even steps of the weight so far.
  double left = std::accumulate(weights.begin(), weights.end(), 0.0);
  double since = left / most / 2;
  for (std::size_t i = 0; i < weights.size() && count_ < most; ++i) {
    const bool all_needed = std::ssize(weights) - static_cast<std::ptrdiff_t>(i) <= most - count_;
    if (all_needed || (since += weights[i]) >= left / (most - count_)) {
      const std::span point = points.subspan(i * dim_, dim_);
      set_centre(count_++, std::vector<double>(point.begin(), point.end()), 1);
      left -= since;
      since = 0;
    }
  }
  std::vector<int> nearest(weights.size());
  for (int round = 0; round < kRounds; ++round) {
    assign(points.data(), nearest);
    std::vector<double> sums(count_ * dim_);
    std::vector<double> totals(count_);
    for (std::size_t i = 0; i < weights.size(); ++i) {
      totals[nearest[i]] += weights[i];
      double* sum = &sums[nearest[i] * dim_];
      for (std::size_t j = 0; j < dim_; ++j) sum[j] += weights[i] * points[i * dim_ + j];
    }
    for (int i = 0; i < count_; ++i) {
      if (totals[i] > 0) set_centre(i, std::span(sums).subspan(i * dim_, dim_), totals[i]);
    }
  }
}

void Clusters::set_centre(int index, std::span<const double> sum, double weight) {
  biases_[index] = 0;
  for (std::size_t i = 0; i < dim_; ++i) {
    const float coordinate = centres_[i * columns_ + index] = static_cast<float>(sum[i] / weight);
    biases_[index] -= coordinate * coordinate / 2;
  }
}

void Clusters::assign(const float* points, std::span<int> nearest) const {
  for (std::size_t first = 0; first < nearest.size(); first += kPageTokens) {
    const std::size_t rows = std::min<std::size_t>(kPageTokens, nearest.size() - first);
    Scratch scratch;
    auto* fits = scratch.take<float>(rows * columns_);
    for (std::size_t i = 0; i < rows; ++i)
      std::copy(biases_.begin(), biases_.end(), fits + i * columns_);
    kernels_.multiply(points + first * dim_, centres_.data(), static_cast<int>(rows),
                      static_cast<int>(dim_), columns_, fits);
    for (std::size_t i = 0; i < rows; ++i, fits += columns_) {
      nearest[first + i] = static_cast<int>(std::max_element(fits, fits + count_) - fits);
    }
  }
}

}  // namespace tightkv::detail
