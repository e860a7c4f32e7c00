// Inputs for `reshape_and_cache_flash`, shared by the tests of the CPU's and the GPU's.
#pragma once

#include <cstdint>
#include <random>
#include <string_view>
#include <vector>

#include "arrays/addressing.h"
#include "tightkv/ops.h"

namespace tightkv::test {

/// Tokens are random bits, so they span their whole type, NaN included. Keys and values are halves
/// of one fused array, and so are their pools.
struct PagedWriteCase {
  static constexpr std::int64_t kTokens = 9, kHeads = 3, kDim = 83, kPages = 4, kPageSize = 5;

  struct Arrays {
    ops::Array key, value;
    ops::MutableArray key_cache, value_cache;
    ops::Array slot_mapping, k_scale, v_scale;
  };

  PagedWriteCase(ops::Element type, std::string_view dtype, bool by_head)
      : element(type),
        pool_element(dtype == "auto" ? type : ops::Element::kUInt8),
        kv_cache_dtype(dtype),
        head_major(by_head),
        tokens(2 * kTokens * kHeads * kDim * detail::size_of(element)),
        pools(2 * kPages * kPageSize * kHeads * kDim * detail::size_of(pool_element), 0xab) {
    std::mt19937 generator(1);
    for (std::uint8_t& byte : tokens) byte = generator();
  }

  /// Over copies of the members that lie at these addresses.
  [[nodiscard]] Arrays arrays(const void* token_data, void* pool_data, const void* slot_data,
                              const float* scale_data) const {
    const auto fused = ops::Array::contiguous(token_data, element, {kTokens, 2, kHeads, kDim});
    ops::Array key{token_data, element, 3, {kTokens, kHeads, kDim}, {fused.strides[0], kDim, 1}};
    ops::Array value = key;
    value.data = detail::address_of(fused, 0, 1);
    auto key_cache =
        ops::MutableArray::contiguous(pool_data, pool_element, {kPages, kPageSize, kHeads, kDim});
    if (head_major) key_cache.strides = {key_cache.strides[0], kDim, kPageSize * kDim, 1};
    ops::MutableArray value_cache = key_cache;
    value_cache.data = detail::address_of(key_cache, 1);
    key_cache.strides[0] *= 2;
    value_cache.strides[0] *= 2;
    return {key,
            value,
            key_cache,
            value_cache,
            ops::Array::contiguous(slot_data, ops::Element::kInt64, {std::ssize(slots)}),
            {scale_data, ops::Element::kFloat32},
            ops::Array::contiguous(scale_data + 1, ops::Element::kFloat32, {kHeads})};
  }

  Arrays arrays() { return arrays(tokens.data(), pools.data(), slots.data(), scales.data()); }

  [[nodiscard]] std::vector<std::uint8_t> pools_written_by_cpu() const {
    PagedWriteCase copy = *this;
    const Arrays a = copy.arrays();
    ops::reshape_and_cache_flash(a.key, a.value, a.key_cache, a.value_cache, a.slot_mapping,
                                 kv_cache_dtype, a.k_scale, a.v_scale);
    return copy.pools;
  }

  ops::Element element;
  ops::Element pool_element;
  std::string_view kv_cache_dtype;
  bool head_major;
  std::vector<std::uint8_t> tokens;
  std::vector<std::uint8_t> pools;
  std::vector<std::int64_t> slots{19, 0, -1, 7, 4, 5, -7, 12};  // The last token is padding.
  std::vector<float> scales{0.3F, 1, 0.01F, 70};  // One for the keys, then one for each head.
};

inline std::vector<PagedWriteCase> paged_write_cases() {
  using enum ops::Element;
  std::vector<PagedWriteCase> cases;
  for (const ops::Element element : {kFloat32, kFloat16, kBFloat16}) {
    for (const std::string_view dtype : {"auto", "fp8", "fp8_e5m2"}) {
      for (const bool head_major : {false, true}) cases.emplace_back(element, dtype, head_major);
    }
  }
  return cases;
}

}  // namespace tightkv::test
