#include "formats/format.h"

#include "common/errors.h"

namespace tightkv {

Format parse_format(std::string_view name) {
  return detail::find_named(detail::kFormats, "format", name).format;
}

const detail::FormatInfo& detail::info_of(Format format) {
  for (const FormatInfo& entry : kFormats) {
    if (entry.format == format) return entry;
  }
  refuse("unknown format number ", static_cast<int>(format), "; use one of ", names_in(kFormats));
}

}  // namespace tightkv
