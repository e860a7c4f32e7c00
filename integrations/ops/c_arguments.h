// From the arguments of tightkv/c_ops.h to those of tightkv/ops.h.
#pragma once

#include <optional>
#include <string_view>

#include "c_api/arguments.h"
#include "tightkv/c_ops.h"
#include "tightkv/ops.h"

namespace tightkv::detail {

static_assert(TKV_FLOAT8_E4M3 == static_cast<int>(ops::Element::kFloat8E4M3) &&
              TKV_INT64_ELEMENT == static_cast<int>(ops::Element::kInt64));

/// It converts to an input where one is wanted.
inline ops::MutableArray array_of(std::string_view name, const tkv_array* array) {
  const tkv_array& given = required(name, array);
  if (given.element < TKV_FLOAT32 || given.element > TKV_INT64_ELEMENT) {
    refuse(name, " has the element ", given.element, "; use a tkv_dtype or a tkv_element");
  }
  return {const_cast<void*>(given.data), static_cast<ops::Element>(given.element), given.rank,
          std::to_array(given.shape), std::to_array(given.strides)};
}

inline std::optional<ops::MutableArray> optional_array_of(std::string_view name,
                                                          const tkv_array* array) {
  if (array == nullptr) return std::nullopt;
  return array_of(name, array);
}

inline ops::Threads threads_of(const tkv_threads* threads) {
  if (threads == nullptr) return {};
  const tkv_threads& given = sized("threads", threads);
  return {unless_default(given.count), {given.parallel_for.run, given.parallel_for.context}};
}

}  // namespace tightkv::detail
