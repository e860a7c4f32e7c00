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

struct Shape {
  const char* name;
  int heads;
  tightkv::LayerOptions layer;
};

/// The layers that see everything, in popular models.
inline std::vector<Shape> popular_shapes() {
  return {{"Llama 3 8B", 32, {.kv_heads = 8, .head_dim = 128}},
          {"gpt-oss", 64, {.kv_heads = 8, .head_dim = 64}},
          {"Qwen3-Coder", 32, {.kv_heads = 4, .head_dim = 128}},
          {"Qwen3.6", 16, {.kv_heads = 2, .head_dim = 256}},
          {"Gemma 4", 16, {.kv_heads = 2, .head_dim = 512}},
          {"GLM-4.7", 20, {.kv_heads = 1, .head_dim = 64, .value_dim = 512, .latent = true}}};
}

class RandomLayer {
 public:
  RandomLayer(const tightkv::CacheOptions& options, int heads, int tokens, int queries)
      : layer_(options.layers[0]),
        heads_(heads),
        queries_(queries),
        numbers_(static_cast<std::size_t>(std::max(tokens * layer_.kv_heads, queries * heads)) *
                 query_dim()),
        out_(static_cast<std::size_t>(queries) * heads * value_dim()),
        sequence_(tightkv::Cache(without_scores(options)).sequence()) {
    std::mt19937 generator(0);
    std::normal_distribution<float> normal;
    for (float& number : numbers_) number = normal(generator);
    sequence_.append(0, keys(tokens), values(tokens));
    std::reverse(numbers_.begin(), numbers_.end());
  }

  /// For the last tokens held.
  void attend() { sequence_.attend(0, tensor(queries_, heads_, query_dim()), out()); }

  /// A whole step: append, attend and seal.
  void step() {
    sequence_.attend(0, tensor(queries_, heads_, query_dim()), keys(queries_), values(queries_),
                     out());
  }

  /// The multiplications of `attend`.
  [[nodiscard]] double products() const {
    return (static_cast<double>(sequence_.length()) - (queries_ - 1) / 2.0) * queries_ * heads_ *
           (query_dim() + value_dim());
  }

 private:
  static tightkv::CacheOptions without_scores(tightkv::CacheOptions options) {
    options.policy = tightkv::Policy{.name = "keydiff"};
    return options;
  }

  [[nodiscard]] int value_dim() const { return layer_.value_dim.value_or(layer_.head_dim); }
  [[nodiscard]] int query_dim() const {
    return layer_.head_dim + (layer_.latent ? value_dim() : 0);
  }

  [[nodiscard]] tightkv::Tensor tensor(int tokens, int heads, int dim) const {
    return tightkv::Tensor::contiguous(numbers_.data(), tightkv::DType::kFloat32, tokens, heads,
                                       dim);
  }

  [[nodiscard]] tightkv::Tensor keys(int tokens) const {
    return tensor(tokens, layer_.kv_heads, layer_.head_dim);
  }

  [[nodiscard]] tightkv::Tensor values(int tokens) const {
    return tensor(tokens, layer_.kv_heads, value_dim());
  }

  tightkv::MutableTensor out() {
    return tightkv::MutableTensor::contiguous(out_.data(), tightkv::DType::kFloat32, queries_,
                                              heads_, value_dim());
  }

  tightkv::LayerOptions layer_;
  int heads_;
  int queries_;
  std::vector<float> numbers_;
  std::vector<float> out_;
  tightkv::Sequence sequence_;
};
