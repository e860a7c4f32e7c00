// vLLM's pools: [pages, page_size, heads, dim], with any order of the first three in memory.
#pragma once

#include <optional>
#include <string_view>

#include "arrays/checks.h"

namespace tightkv::detail {

inline Shape any_pool() {
  return {{kAnySize, kAnySize, kAnySize, kAnySize}, "[pages, page_size, heads, dim]"};
}

/// Refuses pools that disagree with each other, or with their FP8 type, if any.
void check_pools(const Array& key_cache, const Array& value_cache, std::optional<Element> float8);

/// Refuses anything but one float32, or one for each head. It reads no data.
void check_scales_layout(std::string_view name, const Array& scales, std::int64_t heads);

void check_scale_values(std::string_view name, const Array& scales);

inline float scale_of(const Array& scales, std::int64_t head) {
  return count_of(scales) == 1 ? value_at<float>(scales) : value_at<float>(scales, head);
}

}  // namespace tightkv::detail
