#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace tightkv::ops {

/// The first three are those of DType.
enum class Element : std::uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat8E4M3,
  kFloat8E5M2,
  kUInt8,
  kInt8,
  kInt32,
  kInt64,
};

inline constexpr int kMaxRank = 4;

/// A borrowed array of another engine's. Strides count elements.
template <class Void>
struct BasicArray {
  Void* data = nullptr;
  Element element = Element::kFloat32;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};

  template <std::size_t kRank>
  static BasicArray contiguous(Void* data, Element element, const std::int64_t (&shape)[kRank]) {
    static_assert(kRank <= kMaxRank);
    BasicArray array{data, element, kRank};
    std::uint64_t stride = 1;  // One that wraps is refused where the array is used.
    for (std::size_t axis = kRank; axis-- > 0; stride *= static_cast<std::uint64_t>(shape[axis])) {
      array.shape[axis] = shape[axis];
      array.strides[axis] = static_cast<std::int64_t>(stride);
    }
    return array;
  }

  /// An output may serve as an input.
  template <class Const, class = std::enable_if_t<std::is_same_v<Const, const Void>>>
  operator BasicArray<Const>() const {
    return {data, element, rank, shape, strides};
  }
};

using Array = BasicArray<const void>;
using MutableArray = BasicArray<void>;

}  // namespace tightkv::ops
