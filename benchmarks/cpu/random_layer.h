// One layer of random tokens, for the programs beside this file.
#pragma once

#include <tightkv/tightkv.h>

#include <algorithm>
#include <chrono>
#include <random>
#include <vector>

template <class Work>
double seconds_for(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

inline double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return values[values.size() / 2];
}

/// 32 query heads and 8 KV heads.
class RandomLayer {
 public:
  static constexpr int kHeads = 32;
  static constexpr int kKvHeads = 8;

  RandomLayer(const tightkv::CacheOptions& options, int tokens, int queries)
      : dim_(options.layers[0].head_dim),
        queries_(queries),
        numbers_(static_cast<std::size_t>(std::max(tokens * kKvHeads, queries * kHeads)) * dim_),
        out_(static_cast<std::size_t>(queries) * kHeads * dim_),
        sequence_(tightkv::Cache(without_scores(options)).sequence()) {
    std::mt19937 generator(0);
    std::normal_distribution<float> normal;
    for (float& number : numbers_) number = normal(generator);
    sequence_.append(0, tensor(tokens, kKvHeads), tensor(tokens, kKvHeads));
    std::reverse(numbers_.begin(), numbers_.end());
  }

  /// For the last tokens held.
  void attend() { sequence_.attend(0, tensor(queries_, kHeads), out()); }

  /// A whole step: append, attend and seal.
  void step() {
    const tightkv::Tensor tokens = tensor(queries_, kKvHeads);
    sequence_.attend(0, tensor(queries_, kHeads), tokens, tokens, out());
  }

 private:
  static tightkv::CacheOptions without_scores(tightkv::CacheOptions options) {
    options.policy = tightkv::Policy{.name = "keydiff"};
    return options;
  }

  [[nodiscard]] tightkv::Tensor tensor(int tokens, int heads) const {
    return tightkv::Tensor::contiguous(numbers_.data(), tightkv::DType::kFloat32, tokens, heads,
                                       dim_);
  }

  tightkv::MutableTensor out() {
    return tightkv::MutableTensor::contiguous(out_.data(), tightkv::DType::kFloat32, queries_,
                                              kHeads, dim_);
  }

  int dim_;
  int queries_;
  std::vector<float> numbers_;
  std::vector<float> out_;
  tightkv::Sequence sequence_;
};
