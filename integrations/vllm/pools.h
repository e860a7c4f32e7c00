// vLLM's pools: [pages, page_size, heads, dim], with any order of the first three in memory.
#pragma once

#include <string_view>

#include "arrays/checks.h"

namespace tightkv::detail {

inline Shape any_pool() {
  return {{kAnySize, kAnySize, kAnySize, kAnySize}, "[pages, page_size, heads, dim]"};
}

/// Refuses pools that disagree with each other, or with `kv_cache_dtype`.
void check_pools(const Array& key_cache, const Array& value_cache, std::string_view kv_cache_dtype);

/// Refuses anything but one float32, or one for each head, or a row of either for each sequence. It
/// reads no data.
void check_scales_layout(std::string_view name, const Array& scales, std::int64_t heads,
                         std::int64_t sequences = 1);

/// One sequence's row of checked scales. The functions below take such a row.
inline Array scales_for(const Array& scales, std::int64_t sequence = 0) {
  return scales.rank == 2 ? part_of(scales, scales.shape[0] == 1 ? 0 : sequence) : scales;
}

void check_scale_values(std::string_view name, const Array& scales);

inline float scale_of(const Array& scales, std::int64_t head) {
  return count_of(scales) == 1 ? value_at<float>(scales) : value_at<float>(scales, head);
}

}  // namespace tightkv::detail
