#pragma once

#include <cstdint>
#include <span>

#include "kernels/kernels.h"

namespace tightkv::detail {

/// Where finished softmax rows go.
struct SoftmaxOutput {
  MutableTensor out;                   // [tokens][query heads][value dim]
  float* lse = nullptr;                // [tokens][query heads], or null
  std::span<const float> sink_logits;  // [query heads], or empty
  DType value_dtype = DType::kFloat32;

  /// Normalizes one row of `state` in place and stores it. A row that saw no token gives zeros.
  void write(const Kernels& kernels, const SoftmaxState& state, int row, std::int64_t token,
             std::int64_t head) const;
};

[[noreturn]] void refuse_overflow(std::int64_t token, std::int64_t head);

}  // namespace tightkv::detail
