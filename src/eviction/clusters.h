// Weighted k-means.
#pragma once

#include <span>
#include <vector>

#include "kernels/kernels.h"

namespace tightkv::detail {

class Clusters {
 public:
  /// Finds up to `most` among `points`, [weights.size()][dim]. There is a point, and no weight is
  /// 0.
  Clusters(const Kernels& kernels, std::span<const float> points, std::span<const double> weights,
           int most);

  [[nodiscard]] int count() const { return count_; }

  /// Writes the index of the nearest centre for each of `points`, [nearest.size()][dim].
  void assign(const float* points, std::span<int> nearest) const;

 private:
  void set_centre(int index, std::span<const double> sum, double weight);

  const Kernels& kernels_;
  std::size_t dim_;
  int count_ = 0;
  int columns_;
  std::vector<float> centres_;  // [dim][columns_]
  std::vector<float> biases_;   // [columns_]: minus half of a centre's squared norm.
};

}  // namespace tightkv::detail
