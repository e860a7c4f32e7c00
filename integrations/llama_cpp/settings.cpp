#include "settings.h"

#include <charconv>
#include <cstdlib>
#include <limits>
#include <string_view>

#include "common/errors.h"
#include "formats/format.h"

namespace tightkv::llama {
namespace {

using detail::message;

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

Format format_from(const char* name, Format unset) {
  const std::string_view value = variable(name);
  if (value.empty()) return unset;
  for (const detail::FormatInfo& info : detail::kFormats) {
    if (info.name == value) return info.format;
  }
  throw Unservable(message(name, " is \"", value, "\""),
                   message("set it to one of ", detail::names_in(detail::kFormats)));
}

std::int64_t count_from(const char* name, std::int64_t unset) {
  const std::string_view value = variable(name);
  if (value.empty()) return unset;
  std::int32_t count = 0;
  const auto [end, error] = std::from_chars(value.begin(), value.end(), count);
  if (error == std::errc{} && end == value.end() && count >= 0) return count;
  throw Unservable(
      message(name, " is \"", value, "\""),
      message("set it to a number of tokens from 0 to ", std::numeric_limits<std::int32_t>::max()));
}

bool switch_from(const char* name, bool unset) {
  const std::string_view value = variable(name);
  if (value.empty()) return unset;
  if (value == "0" || value == "1") return value == "1";
  throw Unservable(message(name, " is \"", value, "\""), "set it to 0 or 1");
}

/// Whether rounding already costs so much that skipping values adds little to it.
bool is_coarse(Format format) { return format != Format::kExact && format != Format::kInt8; }

}  // namespace

PageSettings settings_from_environment() {
  PageSettings settings;
  settings.format = format_from("TIGHTKV_FORMAT", settings.format);
  settings.value_format = format_from("TIGHTKV_VALUE_FORMAT", settings.format);
  settings.recent = count_from("TIGHTKV_RECENT", settings.recent);
  settings.skip_values = switch_from(
      "TIGHTKV_SKIP_VALUES", is_coarse(settings.format) && is_coarse(settings.value_format));
  return settings;
}

std::string describe(const PageSettings& settings) {
  const std::string_view keys = detail::info_of(settings.format).name;
  if (settings.value_format == settings.format) return std::string(keys);
  return message(keys, ", with values in ", detail::info_of(settings.value_format).name);
}

}  // namespace tightkv::llama
