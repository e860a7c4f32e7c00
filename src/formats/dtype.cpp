#include "formats/dtype.h"

#include "common/errors.h"
#include "tightkv/options.h"

namespace tightkv {

DType parse_dtype(std::string_view name) {
  return detail::find_named(detail::kDTypes, "dtype", name).dtype;
}

std::string_view detail::name_of(DType dtype) {
  for (const NamedDType& entry : kDTypes) {
    if (entry.dtype == dtype) return entry.name;
  }
  refuse("unknown dtype number ", static_cast<int>(dtype), "; use one of ", names_in(kDTypes));
}

}  // namespace tightkv
