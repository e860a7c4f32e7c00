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

  [[nodiscard]] std::int64_t tokens() const { return tensor.shape[0]; }
  [[nodiscard]] std::int64_t rows() const { return tokens() * group; }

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
        newest(scratch.take<std::int32_t>(count)),
        rows{data, count, newest, 0, queries.softcap * std::numbers::log2e_v<float>} {
    const float factor = queries.scale * std::numbers::log2e_v<float>;
    const std::int64_t first_position = ref.layer.length - queries.tokens();
    for (int i = 0; i < count; ++i) {
      float* query = row(i);
      queries.load(ref.runtime.kernels, head, first_row + i, query);
      for (int channel = 0; channel < width; ++channel) query[channel] *= factor;
      newest[i] = static_cast<std::int32_t>(first_position + (first_row + i) / queries.group);
    }
  }

  [[nodiscard]] float* row(std::ptrdiff_t i) const { return data + i * width; }

  int width;
  float* data;
  std::int32_t* newest;
  QueryRows rows;
};

}  // namespace tightkv::detail
