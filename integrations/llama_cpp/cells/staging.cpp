#include "cells/staging.h"

#include <algorithm>
#include <utility>

#include "formats/dtype.h"

namespace tightkv::llama {

void Staging::add(Part part, const Tensor& rows, std::span<const std::uint8_t> wanted) {
  std::vector<float> copy = std::exchange(unused_[part.side], {});
  copy.clear();
  const std::int64_t size = rows.shape[2];
  copy.reserve(rows.shape[0] * size);
  for (std::int64_t token = 0; token < rows.shape[0]; ++token) {
    if (!wanted.empty() && wanted[token] == 0) continue;
    const std::byte* row = detail::row_of(rows, token, 0);
    if (rows.dtype == DType::kFloat32) {
      const auto* floats = reinterpret_cast<const float*>(row);
      copy.insert(copy.end(), floats, floats + size);
    } else {
      const auto* halves = reinterpret_cast<const std::uint16_t*>(row);
      std::transform(halves, halves + size, std::back_inserter(copy), detail::from_float16);
    }
  }
  parts_[number_of(cache_, part)] = std::move(copy);
}

MutableTensor Staging::rows(Part part) {
  std::vector<float>& copy = parts_[number_of(cache_, part)];
  const auto tokens = static_cast<std::int64_t>(copy.size() / row_size(cache_, part));
  return MutableTensor::contiguous(copy.data(), DType::kFloat32, tokens, heads_of(cache_, part),
                                   dim_of(cache_, part));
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
