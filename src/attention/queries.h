#pragma once

#include <cstdint>
#include <numbers>

#include "attention/mask.h"
#include "attention/query_form.h"
#include "kernels/kernels.h"

namespace tightkv::detail {

/// The queries of one sequence's newest tokens. A KV head sees them as rows: token after token, and
/// within a token the heads of its group.
struct Queries {
  Tensor tensor;
  int group = 1;  // Query heads to a KV head.
  float scale = 1;
  float softcap = 0;  // 0 for none.
  Mask mask{};
  std::int64_t length = 0;        // Of the sequence, with these tokens.
  std::int64_t first_token = 0;   // Where they start among all the call's tokens.
  const Sight* sights = nullptr;  // [tokens], in place of the mask; neither end may fall.
  QueryForm form{};

  [[nodiscard]] std::int64_t tokens() const { return tensor.shape[0]; }
  [[nodiscard]] std::int64_t rows() const { return tokens() * group; }

  [[nodiscard]] Sight sight(std::int64_t row) const {
    if (sights != nullptr) return sights[row / group];
    return mask.sight(length - tokens() + row / group, length - tokens(), length);
  }

  [[nodiscard]] Sight sinks_sight(std::int64_t row) const {
    return mask.sinks_sight(length - tokens() + row / group, length - tokens(), length);
  }

  /// Writes one row, unscaled, and padded to whole groups.
  void load(const Kernels& kernels, int head, std::int64_t row, float* to) const {
    const auto dim = static_cast<int>(tensor.shape[2]);
    kernels.load_row(row_of(tensor, row / group, std::int64_t{head} * group + row % group),
                     tensor.dtype, tensor.strides[2], dim, to);
    if (!form.is_plain()) form.undo({to, static_cast<std::size_t>(dim)});
  }
};

/// Query rows in the form that the kernels take, in scratch memory, where they may still be edited.
struct LoadedQueries {
  /// The most rows that are worth loading at once: more gain nothing, and spill out of the cache.
  static constexpr int kMostRows = 96;

  LoadedQueries(const Kernels& kernels, const Queries& queries, int head, std::int64_t first_row,
                int rows, Scratch& scratch)
      : count(rows),
        width(round_up(static_cast<int>(queries.tensor.shape[2]), kGroupCodes)),
        softcap(queries.softcap * std::numbers::log2e_v<float>),
        data(scratch.take<float>(static_cast<std::size_t>(count) * width)),
        oldest(scratch.take<std::int32_t>(count)),
        newest(scratch.take<std::int32_t>(count)) {
    const float factor = queries.scale * std::numbers::log2e_v<float>;
    if (queries.tensor.dtype == DType::kBFloat16 && factor >= 0x1p-30F) bfloat16_unit = factor;
    for (int i = 0; i < count; ++i) {
      float* query = row(i);
      queries.load(kernels, head, first_row + i, query);
      for (int channel = 0; channel < width; ++channel) query[channel] *= factor;
      set_sight(i, queries.sight(first_row + i));
    }
  }

  [[nodiscard]] float* row(std::ptrdiff_t i) const { return data + i * width; }

  void set_sight(int i, const Sight& sight) const {
    oldest[i] = static_cast<std::int32_t>(sight.oldest);
    newest[i] = static_cast<std::int32_t>(sight.newest);
  }

  /// `rope` may be null if no page has a turn.
  [[nodiscard]] QueryRows for_kernels(const Rope* rope) const {
    return {data, count, oldest, newest, softcap, rope};
  }

  int count;
  int width;
  float softcap;
  float* data;
  std::int32_t* oldest;
  std::int32_t* newest;
  float bfloat16_unit = 0;  // For QueryRows, while `data` are unedited.
};

}  // namespace tightkv::detail
