#pragma once

#include <cstdint>
#include <span>

namespace tightkv::detail {

/// Where the elements of a caller's strided array lie. It has at most four axes.
struct Geometry {
  const void* data;
  std::int64_t element_bytes;
  std::span<const std::int64_t> shape;
  std::span<const std::int64_t> strides;  // In elements.

  [[nodiscard]] bool empty() const;

  /// Whether no size is negative, and no count or offset overflows. The rest rely on it.
  [[nodiscard]] bool is_possible() const;

  [[nodiscard]] bool elements_share_memory() const;

  /// Whether the spans from the first byte to the last meet.
  [[nodiscard]] bool may_overlap(const Geometry& other) const;
};

}  // namespace tightkv::detail
