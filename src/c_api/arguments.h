// From C's arguments to C++'s. Only what C++'s types rule out is checked here.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <limits>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>

#include "common/errors.h"
#include "tightkv/c_ops.h"
#include "tightkv/options.h"

namespace tightkv::detail {

template <class T>
T& required(std::string_view name, T* pointer) {
  if (pointer == nullptr) refuse(name, " is a null pointer; pass a valid one");
  return *pointer;
}

template <class T>
std::span<T> span_of(std::string_view name, T* data, std::size_t count) {
  if (data == nullptr && count != 0) {
    refuse(name, " is a null pointer with a count of ", count, "; pass its data");
  }
  if (count > std::numeric_limits<std::ptrdiff_t>::max() / sizeof(T[1])) {
    refuse(name, " has a count of ", count, ", which no memory can hold; pass its true count");
  }
  return {data, count};
}

inline std::span<const float> span_of(std::string_view name, const tkv_floats& floats) {
  return span_of(name, floats.data, floats.count);
}

template <class T>
std::optional<T> unless_default(T value) {
  return value == TKV_DEFAULT ? std::nullopt : std::optional(value);
}

template <class T>
std::optional<T> unless_zero(T value) {
  return value == 0 ? std::nullopt : std::optional(value);
}

/// C's constants have the values of the enumerators, from 0 to `last`.
template <class Enum>
Enum enum_of(std::string_view name, std::int32_t value, Enum last, std::string_view constants) {
  if (value < 0 || value > static_cast<std::int32_t>(last)) {
    refuse(name, " is ", value, "; use one of ", constants);
  }
  return static_cast<Enum>(value);
}

DType dtype_of(std::string_view name, tkv_dtype dtype);
Format format_of(std::string_view name, tkv_format format);
std::optional<Share> share_of(std::string_view name, tkv_share share);

Tensor input_of(std::string_view name, const tkv_tensor* tensor);
MutableTensor output_of(std::string_view name, const tkv_tensor* tensor);

/// Refuses a struct that was never initialized, or that sets fields unknown to this version.
void check_size(std::string_view name, const void* fields, std::size_t size, std::size_t known);

/// A copy of a struct that starts with its size. Fields that the caller's header lacks are zero, so
/// a field added later must mean "as before" when it is. It must also leave no padding, which
/// could hold anything where the next field would go.
template <class Struct>
Struct sized(std::string_view name, const Struct* fields) {
  const std::size_t size = required(name, fields).size;
  check_size(name, fields, size, sizeof(Struct));
  Struct copy{};
  std::memcpy(&copy, fields, std::min(size, sizeof copy));
  return copy;
}

/// Visits an array of such structs, which are as far apart as the caller's header makes them.
template <class Struct, class Visit>
void for_each_sized(std::string_view name, const Struct* array, std::size_t count,
                    const Visit& visit) {
  const auto* next = reinterpret_cast<const std::byte*>(span_of(name, array, count).data());
  for (std::size_t i = 0; i < count; ++i, next += array->size) {
    visit(sized(message(name, "[", i, "]"), reinterpret_cast<const Struct*>(next)));
  }
}

}  // namespace tightkv::detail
