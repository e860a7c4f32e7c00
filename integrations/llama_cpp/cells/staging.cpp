#include "cells/staging.h"

#include <algorithm>
#include <utility>

#include "formats/dtype.h"

namespace tightkv::llama {

void Staging::add(Part part, const Tensor& rows, std::span<const std::uint8_t> wanted) {
  constexpr std::size_t kFloatsWorthDiscarding = std::size_t{1} << 16;
  Copy copy = std::exchange(unused_[part.side], {});
  const std::int64_t size = rows.shape[2];
  const std::size_t most = rows.shape[0] * size;
  if (copy.memory.size() < sizeof(float) * most) {
    copy.memory = {sizeof(float) * most, false};
  } else if (copy.floats > 8 * most + kFloatsWorthDiscarding) {
    detail::system::discard(copy.memory.data(), copy.memory.size());
  }
  auto* const first = reinterpret_cast<float*>(copy.memory.data());
  float* next = first;
  for (std::int64_t token = 0; token < rows.shape[0]; ++token) {
    if (!wanted.empty() && wanted[token] == 0) continue;
    const std::byte* row = detail::row_of(rows, token, 0);
    if (rows.dtype == DType::kFloat32) {
      next = std::copy_n(reinterpret_cast<const float*>(row), size, next);
    } else {
      const auto* halves = reinterpret_cast<const std::uint16_t*>(row);
      next = std::transform(halves, halves + size, next, detail::from_float16);
    }
  }
  copy.floats = next - first;
  parts_[number_of(cache_, part)] = std::move(copy);
}

MutableTensor Staging::rows(Part part) {
  const Copy& copy = parts_[number_of(cache_, part)];
  const auto tokens = static_cast<std::int64_t>(copy.floats / row_size(cache_, part));
  return MutableTensor::contiguous(copy.memory.data(), DType::kFloat32, tokens,
                                   heads_of(cache_, part), dim_of(cache_, part));
}

void Staging::release(int layer) noexcept {
  for (const Side side : {kKeys, kValues}) {
    if (has({layer, side}))
      unused_[side] = std::exchange(parts_[number_of(cache_, {layer, side})], {});
  }
}

void Staging::release_all() noexcept {
  for (int layer = 0; layer < layers_of(cache_); ++layer) release(layer);
}

}  // namespace tightkv::llama
