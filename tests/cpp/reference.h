// Inputs for the tests, and plain float64 attention to check against.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <complex>
#include <cstdint>
#include <random>
#include <vector>

#include "tightkv/tightkv.h"

namespace tightkv::test {

struct FormatCase {
  Format format;
  double usual_error;
};

inline constexpr std::array<FormatCase, 5> kFormatCases{{{Format::kExact, 1e-3},
                                                         {Format::kInt8, 0.015},
                                                         {Format::kInt4, 0.13},
                                                         {Format::kInt3, 0.23},
                                                         {Format::kInt2, 0.42}}};

/// float32 [tokens][heads][dim]
struct Array {
  Array(std::int64_t token_count, std::int64_t head_count, std::int64_t channels)
      : tokens(token_count), heads(head_count), dim(channels), data(tokens * heads * dim) {}

  static Array normal(unsigned seed, std::int64_t tokens, std::int64_t heads, std::int64_t dim) {
    Array array(tokens, heads, dim);
    std::mt19937 generator(seed);
    std::normal_distribution<float> distribution;
    for (float& value : array.data) value = distribution(generator);
    return array;
  }

  float* row(std::int64_t token, std::int64_t head) { return &data[(token * heads + head) * dim]; }
  [[nodiscard]] const float* row(std::int64_t token, std::int64_t head) const {
    return &data[(token * heads + head) * dim];
  }
  [[nodiscard]] Tensor in() const {
    return Tensor::contiguous(data.data(), DType::kFloat32, tokens, heads, dim);
  }
  MutableTensor out() {
    return MutableTensor::contiguous(data.data(), DType::kFloat32, tokens, heads, dim);
  }

  std::int64_t tokens, heads, dim;
  std::vector<float> data;
};

/// The inputs of one call to `attend`, and room for its output.
struct Step {
  Step(unsigned seed, int tokens, const LayerOptions& layer, int group = 1)
      : q(Array::normal(3 * seed, tokens, layer.kv_heads * group,
                        layer.head_dim + (layer.latent ? layer.value_dim.value_or(0) : 0))),
        k(Array::normal(3 * seed + 1, tokens, layer.kv_heads, layer.head_dim)),
        v(Array::normal(3 * seed + 2, tokens, layer.kv_heads,
                        layer.value_dim.value_or(layer.head_dim))),
        out(tokens, q.heads, v.dim) {}

  const std::vector<float>& attend(Sequence& sequence, int layer = 0,
                                   const AttendOptions& options = {}) {
    sequence.attend(layer, q.in(), k.in(), v.in(), out.out(), options);
    return out.data;
  }

  Array q, k, v, out;
};

/// Moves an embedded query or key `by` positions later, in float64.
inline void turn_row(const Rope& rope, std::int64_t by, float* row) {
  const std::size_t pairs = rope.inv_freq.size();
  for (std::size_t i = 0; i < pairs; ++i) {
    float& x = row[rope.interleaved ? 2 * i : i];
    float& y = row[rope.interleaved ? 2 * i + 1 : i + pairs];
    const auto turned =
        std::complex<double>(x, y) * std::polar(1.0, static_cast<double>(by) * rope.inv_freq[i]);
    x = static_cast<float>(turned.real());
    y = static_cast<float>(turned.imag());
  }
}

/// Relative L2 distance.
template <class A, class B>
double relative_error(const A& actual, const B& expected) {
  if (actual.size() != expected.size()) return INFINITY;
  double distance = 0;
  double norm = 0;
  for (std::size_t i = 0; i < actual.size(); ++i) {
    const auto target = static_cast<double>(expected[i]);
    distance += (actual[i] - target) * (actual[i] - target);
    norm += target * target;
  }
  return std::sqrt(distance / norm);
}

/// What `attend` must give: attention over what `read` returns, plus the step's tokens.
inline std::vector<double> expected_output(const Sequence& sequence, const LayerOptions& layer,
                                           const Step& step, int index = 0,
                                           const AttendOptions& options = {}) {
  const std::int64_t start = sequence.length(index);
  const std::int64_t group = step.q.heads / step.k.heads;
  std::vector<double> out(step.out.data.size());
  for (int head = 0; head < step.k.heads; ++head) {
    Tokens lane = sequence.read(index, head);
    for (int t = 0; t < step.k.tokens; ++t) {
      lane.positions.push_back(start + t);
      lane.keys.insert(lane.keys.end(), step.k.row(t, head), step.k.row(t, head) + step.k.dim);
      lane.values.insert(lane.values.end(), step.v.row(t, head), step.v.row(t, head) + step.v.dim);
    }
    for (std::int64_t row = 0; row < step.q.tokens * group; ++row) {
      const std::int64_t token = row / group;
      const std::int64_t query_head = head * group + row % group;
      const float* query = step.q.row(token, query_head);
      double* result = &out[(token * step.q.heads + query_head) * step.v.dim];
      double sum = 0;
      for (std::size_t i = 0; i < lane.positions.size(); ++i) {
        const std::int64_t age = start + token - lane.positions[i];
        const bool sink = lane.positions[i] < layer.sinks.value_or(0);
        const bool in_reach = age >= 0 && (!layer.window || age < *layer.window || sink);
        const bool alongside = !options.causal && lane.positions[i] >= start;
        if (!in_reach && !alongside) continue;
        if (options.chunk && lane.positions[i] / *options.chunk != (start + token) / *options.chunk)
          continue;
        double logit = 0;
        for (int c = 0; c < step.k.dim; ++c)
          logit += double{query[c]} * lane.keys[i * step.k.dim + c];
        for (std::int64_t c = 0; c < step.q.dim - step.k.dim; ++c)  // A latent.
          logit += double{query[step.k.dim + c]} * lane.values[i * step.v.dim + c];
        const double weight = std::exp(logit / std::sqrt(static_cast<double>(step.q.dim)));
        sum += weight;
        for (int c = 0; c < step.v.dim; ++c) result[c] += weight * lane.values[i * step.v.dim + c];
      }
      for (int c = 0; c < step.v.dim; ++c) result[c] /= sum;
    }
  }
  return out;
}

/// Everything that can be read, in a form that compares exactly.
inline std::vector<float> contents(const Cache& cache, const Sequence& sequence) {
  std::vector<float> all;
  for (int layer = 0; layer < std::ssize(cache.options().layers); ++layer) {
    all.push_back(static_cast<float>(sequence.length(layer)));
    for (int head = 0; head < cache.options().layers[layer].kv_heads; ++head) {
      const Tokens lane = sequence.read(layer, head);
      for (const std::int64_t position : lane.positions)
        all.push_back(static_cast<float>(position));
      all.insert(all.end(), lane.keys.begin(), lane.keys.end());
      all.insert(all.end(), lane.values.begin(), lane.values.end());
    }
  }
  return all;
}

}  // namespace tightkv::test
