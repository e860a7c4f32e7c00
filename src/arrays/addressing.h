// Addressing in arrays that have been checked.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "tightkv/array.h"
#include "tightkv/tensor.h"

namespace tightkv::detail {

using ops::Array;
using ops::BasicArray;
using ops::Element;
using ops::MutableArray;

static_assert(static_cast<DType>(Element::kFloat32) == DType::kFloat32 &&
              static_cast<DType>(Element::kFloat16) == DType::kFloat16 &&
              static_cast<DType>(Element::kBFloat16) == DType::kBFloat16);

constexpr bool is_float(Element element) { return element <= Element::kBFloat16; }

/// For floats.
constexpr DType dtype_of(Element element) { return static_cast<DType>(element); }

constexpr int size_of(Element element) {
  if (element == Element::kInt64) return 8;
  if (element == Element::kFloat32 || element == Element::kInt32) return 4;
  return is_float(element) ? 2 : 1;
}

inline std::int64_t count_of(const Array& array) {
  std::int64_t count = 1;
  for (int axis = 0; axis < array.rank; ++axis) count *= array.shape[axis];
  return count;
}

/// The address of `array[index...]`. Axes left out are at 0.
template <class Void, class... Index>
constexpr auto* address_of(const BasicArray<Void>& array, Index... index) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  std::int64_t offset = 0;
  [[maybe_unused]] int axis = 0;
  ((offset += index * array.strides[axis++]), ...);
  return static_cast<Byte*>(array.data) + offset * size_of(array.element);
}

template <class T, class... Index>
T value_at(const Array& array, Index... index) {
  T value;
  std::memcpy(&value, address_of(array, index...), sizeof value);
  return value;
}

template <class T, class... Index>
void set_value(T value, const MutableArray& array, Index... index) {
  std::memcpy(address_of(array, index...), &value, sizeof value);
}

/// For int32 or int64.
template <class... Index>
std::int64_t index_at(const Array& array, Index... index) {
  return array.element == Element::kInt32 ? value_at<std::int32_t>(array, index...)
                                          : value_at<std::int64_t>(array, index...);
}

/// `array[index...]`
template <class Void, class... Index>
BasicArray<Void> part_of(const BasicArray<Void>& array, Index... index) {
  constexpr int kDropped = sizeof...(Index);
  BasicArray<Void> part{address_of(array, index...), array.element, array.rank - kDropped};
  std::copy(array.shape.begin() + kDropped, array.shape.end(), part.shape.begin());
  std::copy(array.strides.begin() + kDropped, array.strides.end(), part.strides.begin());
  return part;
}

/// For floats of rank 3.
template <class Void>
BasicTensor<Void> tensor_of(const BasicArray<Void>& array) {
  return {array.data,
          dtype_of(array.element),
          {array.shape[0], array.shape[1], array.shape[2]},
          {array.strides[0], array.strides[1], array.strides[2]}};
}

/// The reverse, for a tensor whose dtype is known.
template <class Void>
BasicArray<Void> array_of(const BasicTensor<Void>& tensor) {
  return {tensor.data,
          static_cast<Element>(tensor.dtype),
          3,
          {tensor.shape[0], tensor.shape[1], tensor.shape[2]},
          {tensor.strides[0], tensor.strides[1], tensor.strides[2]}};
}

}  // namespace tightkv::detail
