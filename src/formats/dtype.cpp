#include "formats/dtype.h"

#include <array>

#include "common/errors.h"
#include "tightkv/options.h"

namespace tightkv {
namespace {

struct NamedDType {
  std::string_view name;
  DType dtype;
};

constexpr std::array<NamedDType, 3> kDTypes{
    {{"float32", DType::kFloat32}, {"float16", DType::kFloat16}, {"bfloat16", DType::kBFloat16}}};

}  // namespace

DType parse_dtype(std::string_view name) {
  return detail::find_named(kDTypes, "dtype", name).dtype;
}

std::string_view detail::name_of(DType dtype) {
  for (const NamedDType& entry : kDTypes) {
    if (entry.dtype == dtype) return entry.name;
  }
  refuse("unknown dtype number ", static_cast<int>(dtype), "; use one of ", names_in(kDTypes));
}

}  // namespace tightkv
