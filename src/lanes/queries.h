#pragma once

#include <cstdint>
#include <numbers>

#include "lanes/layer_ref.h"

namespace tightkv::detail {

/// The queries of a layer's newest tokens. A lane sees them as rows: token after token, and within
/// a token the heads of its group.
struct Queries {
  Tensor tensor;
  int group = 1;  // Query heads to a KV head.
  float scale = 1;
  float softcap = 0;  // 0 for none.
  bool causal = true;

  [[nodiscard]] std::int64_t tokens() const { return tensor.shape[0]; }
  [[nodiscard]] std::int64_t rows() const { return tokens() * group; }

  /// The last position that a token sees, in a layer of `length` tokens.
  [[nodiscard]] std::int64_t newest_seen(std::int64_t length, std::int64_t token) const {
    return causal ? length - tokens() + token : length - 1;
  }

  /// The first, sinks aside.
  [[nodiscard]] std::int64_t oldest_seen(const LayerConfig& config, std::int64_t length,
                                         std::int64_t token) const {
    const std::int64_t first = length - tokens();
    const std::int64_t oldest = config.oldest_seen(first + token);
    return causal ? oldest : std::min(oldest, std::max(first, config.sinks));
  }

  /// Writes one row as it came, padded to the keys' width.
  void load(const Kernels& kernels, int head, std::int64_t row, float* to) const {
    kernels.load_row(row_of(tensor, row / group, std::int64_t{head} * group + row % group),
                     tensor.dtype, tensor.strides[2], static_cast<int>(tensor.shape[2]), to);
  }
};

/// Query rows in the form that the kernels take, in scratch memory, where they may still be edited.
struct LoadedQueries {
  /// The most rows that are worth loading at once: more gain nothing, and spill out of the cache.
  static constexpr int kMostRows = 96;

  LoadedQueries(const LayerRef& ref, const Queries& queries, int head, std::int64_t first_row,
                int count, Scratch& scratch)
      : width(ref.config.format.keys.width),
        data(scratch.take<float>(static_cast<std::size_t>(count) * width)),
        oldest(scratch.zeros<std::int32_t>(count)),
        newest(scratch.take<std::int32_t>(count)),
        rows{data, count, oldest, newest, queries.softcap * std::numbers::log2e_v<float>} {
    const float factor = queries.scale * std::numbers::log2e_v<float>;
    for (int i = 0; i < count; ++i) {
      float* query = row(i);
      queries.load(ref.runtime.kernels, head, first_row + i, query);
      for (int channel = 0; channel < width; ++channel) query[channel] *= factor;
      const std::int64_t token = (first_row + i) / queries.group;
      newest[i] = static_cast<std::int32_t>(queries.newest_seen(ref.layer.length, token));
      if (ref.config.window == 0) continue;
      oldest[i] =
          static_cast<std::int32_t>(queries.oldest_seen(ref.config, ref.layer.length, token));
    }
  }

  [[nodiscard]] float* row(std::ptrdiff_t i) const { return data + i * width; }

  int width;
  float* data;
  std::int32_t* oldest;
  std::int32_t* newest;
  QueryRows rows;
};

}  // namespace tightkv::detail
