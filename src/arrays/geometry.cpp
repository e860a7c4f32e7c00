#include "arrays/geometry.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>
#include <utility>

namespace tightkv::detail {
namespace {

constexpr std::size_t kMostAxes = 4;

// Leaves room to add an extent for each axis, in bytes.
constexpr std::int64_t kMostElements = std::numeric_limits<std::int64_t>::max() / 64;

bool product_fits(std::int64_t a, std::int64_t b, std::int64_t& product) {
  return !__builtin_mul_overflow(a, b, &product) && product <= kMostElements &&
         product >= -kMostElements;
}

/// The first byte and the one after the last.
std::pair<std::uintptr_t, std::uintptr_t> span_of(const Geometry& array) {
  auto low = reinterpret_cast<std::uintptr_t>(array.data);
  std::uintptr_t high = low + array.element_bytes;
  for (std::size_t axis = 0; axis < array.shape.size(); ++axis) {
    const std::int64_t reach = (array.shape[axis] - 1) * array.strides[axis];
    (reach < 0 ? low : high) += reach * array.element_bytes;
  }
  return {low, high};
}

}  // namespace

bool Geometry::empty() const { return std::find(shape.begin(), shape.end(), 0) != shape.end(); }

bool Geometry::is_possible() const {
  std::int64_t elements = 1;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    const std::int64_t size = std::max<std::int64_t>(shape[axis], 1);
    std::int64_t reach = 0;
    if (shape[axis] < 0 || !product_fits(elements, size, elements) ||
        !product_fits(size - 1, strides[axis], reach)) {
      return false;
    }
  }
  return true;
}

bool Geometry::elements_share_memory() const {
  if (empty()) return false;
  std::array<std::pair<std::int64_t, std::int64_t>, kMostAxes> steps{};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1) steps[axis] = {std::abs(strides[axis]), shape[axis]};
  }
  std::sort(steps.begin(), steps.end());
  std::int64_t reach = 0;
  for (const auto& [stride, size] : steps) {
    if (size == 0) continue;
    if (stride <= reach) return true;
    reach += (size - 1) * stride;
  }
  return false;
}

bool Geometry::may_overlap(const Geometry& other) const {
  if (empty() || other.empty()) return false;
  const auto [low, high] = span_of(*this);
  const auto [other_low, other_high] = span_of(other);
  return low < other_high && other_low < high;
}

}  // namespace tightkv::detail
