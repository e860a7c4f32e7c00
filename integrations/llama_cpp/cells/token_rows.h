// Some of a batch's tokens, in float32 tensors of [tokens, heads, dim].
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <span>

#include "common/scratch.h"
#include "formats/dtype.h"
#include "tightkv/tensor.h"

namespace tightkv::llama {

inline Tensor read_only(const MutableTensor& tensor) {
  return {tensor.data, tensor.dtype, tensor.shape, tensor.strides};
}

inline bool consecutive(std::span<const int> numbers) {
  return std::adjacent_find(numbers.begin(), numbers.end(),
                            [](int a, int b) { return b != a + 1; }) == numbers.end();
}

template <class Void>
MutableTensor room_for(std::int64_t tokens, const BasicTensor<Void>& like,
                       detail::Scratch& scratch) {
  return MutableTensor::contiguous(scratch.take<float>(tokens * like.shape[1] * like.shape[2]),
                                   DType::kFloat32, tokens, like.shape[1], like.shape[2]);
}

inline void copy_token(const Tensor& from, std::int64_t source, const MutableTensor& to,
                       std::int64_t target) {
  for (std::int64_t head = 0; head < to.shape[1]; ++head) {
    std::memcpy(detail::row_of(to, target, head), detail::row_of(from, source, head),
                sizeof(float) * to.shape[2]);
  }
}

/// They are copied only if they are not consecutive.
inline Tensor select_tokens(const Tensor& all, std::span<const int> tokens,
                            detail::Scratch& scratch) {
  if (consecutive(tokens)) return detail::slice_of(all, tokens.front(), std::ssize(tokens));
  const MutableTensor copy = room_for(std::ssize(tokens), all, scratch);
  for (std::int64_t i = 0; i < std::ssize(tokens); ++i) copy_token(all, tokens[i], copy, i);
  return read_only(copy);
}

/// The tensor is contiguous.
inline std::span<float> numbers_of(const MutableTensor& tensor, std::int64_t token) {
  return {reinterpret_cast<float*>(detail::row_of(tensor, token, 0)),
          static_cast<std::size_t>(tensor.shape[1] * tensor.shape[2])};
}

/// Zeroes a token if float16 cannot hold one of its numbers, and returns whether it did.
inline bool zero_if_not_finite(const MutableTensor& tensor, std::int64_t token) {
  constexpr float kOverflow = 65520;
  const std::span<float> numbers = numbers_of(tensor, token);
  if (std::all_of(numbers.begin(), numbers.end(), [](float x) { return std::abs(x) < kOverflow; }))
    return false;
  std::fill(numbers.begin(), numbers.end(), 0.0F);
  return true;
}

}  // namespace tightkv::llama
