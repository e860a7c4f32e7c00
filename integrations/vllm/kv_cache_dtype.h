#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "arrays/addressing.h"
#include "common/errors.h"
#include "formats/float8.h"
#include "tightkv/array.h"

namespace tightkv::detail {

/// The type that vLLM's `kv_cache_dtype` names, or none for "auto".
inline std::optional<ops::Element> parse_kv_cache_dtype(std::string_view name) {
  struct Named {
    std::string_view name;
    std::optional<ops::Element> element;
  };
  static constexpr std::array<Named, 6> kNames{{{"auto", std::nullopt},
                                                {"fp8", ops::Element::kFloat8E4M3},
                                                {"fp8_e4m3", ops::Element::kFloat8E4M3},
                                                {"fp8_e5m2", ops::Element::kFloat8E5M2},
                                                {"float16", ops::Element::kFloat16},
                                                {"bfloat16", ops::Element::kBFloat16}}};
  return find_named(kNames, "kv_cache_dtype", name).element;
}

/// The same, if it is an FP8 type.
inline std::optional<ops::Element> float8_of(std::string_view kv_cache_dtype) {
  const auto element = parse_kv_cache_dtype(kv_cache_dtype);
  return element && !is_float(*element) ? element : std::nullopt;
}

constexpr const Float8& float8_type(ops::Element element) {
  return element == ops::Element::kFloat8E4M3 ? kE4M3 : kE5M2;
}

}  // namespace tightkv::detail
