// Which parts of its sources a part of a node's result is computed from.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "host/host.h"

namespace tightkv::llama {

inline constexpr int kWholeAxis = -1;

/// For each axis of a source, the axis of the result whose range it follows.
using AxisMap = std::array<int, 4>;
inline constexpr AxisMap kWholeSource{kWholeAxis, kWholeAxis, kWholeAxis, kWholeAxis};

struct SliceRule {
  std::array<AxisMap, std::tuple_size_v<decltype(ggml::Tensor::src)>> sources;
  /// The operation may need contiguous tensors, so it is run for each index of the outer axes.
  bool by_outer_index = false;
  /// Its source has another shape, and as many numbers.
  bool reshapes = false;
};

/// Nothing unless each index of the result's `axis` can be computed alone.
std::optional<SliceRule> slice_rule(const ggml::Host& host, const ggml::Tensor& node, int axis);

}  // namespace tightkv::llama
