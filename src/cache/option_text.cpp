#include "cache/option_text.h"

#include <charconv>
#include <limits>
#include <locale>
#include <sstream>

#include "common/limits.h"
#include "formats/dtype.h"
#include "formats/format.h"

namespace tightkv::detail {
namespace {

std::int64_t whole_number(std::string_view shown, std::string_view text, std::int64_t most) {
  std::int64_t number = 0;
  const char* stop = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), stop, number);
  if (error != std::errc{} || end != stop || number < 0 || number > most) {
    refuse(shown, " is \"", text, "\"; use a whole number from 0 to ", most);
  }
  return number;
}

template <class Table>
const auto& one_of(const Table& table, std::string_view shown, std::string_view text) {
  for (const auto& entry : table) {
    if (entry.name == text) return entry;
  }
  refuse(shown, " is \"", text, "\"; use one of ", names_in(table));
}

}  // namespace

void parse_value(std::string_view shown, std::string_view text, Format& to) {
  to = one_of(kFormats, shown, text).format;
}

void parse_value(std::string_view shown, std::string_view text, DType& to) {
  to = one_of(kDTypes, shown, text).dtype;
}

void parse_value(std::string_view shown, std::string_view text, bool& to) {
  if (text != "0" && text != "1") refuse(shown, " is \"", text, "\"; use 0 or 1");
  to = text == "1";
}

void parse_value(std::string_view shown, std::string_view text, int& to) {
  to = static_cast<int>(whole_number(shown, text, std::numeric_limits<int>::max()));
}

void parse_value(std::string_view shown, std::string_view text, std::int64_t& to) {
  to = whole_number(shown, text, kMaxLength);
}

void parse_value(std::string_view shown, std::string_view text, std::size_t& to) {
  to = static_cast<std::size_t>(
      whole_number(shown, text, std::numeric_limits<std::ptrdiff_t>::max()));
}

void parse_value(std::string_view /*shown*/, std::string_view text, std::string& to) { to = text; }

void parse_value(std::string_view shown, std::string_view text, double& to) {
  const double share = decimal_number(text).value_or(0);
  if (share <= 0 || share > 1)
    refuse(shown, " is \"", text, "\"; use a share above 0 and at most 1, such as 0.1");
  to = share;
}

std::optional<double> decimal_number(std::string_view text) {
  std::istringstream stream{std::string(text)};
  stream.imbue(std::locale::classic());
  double number = 0;
  const bool plain = text.find_first_not_of("0123456789.e-") == std::string_view::npos;
  return plain && stream >> number && stream.eof() ? std::optional(number) : std::nullopt;
}

void set_option(CacheOptions& options, std::string_view name, std::string_view text,
                std::string_view shown) {
  with_option_named(std::tuple_cat(kLayerOptions, kCacheOptions, kUnsavedOptions), name,
                    [&](const auto& option) {
                      if constexpr (std::is_invocable_v<decltype(option.member), CacheOptions&>) {
                        parse_value(shown, text, options.*option.member);
                      } else {
                        for (LayerOptions& layer : options.layers)
                          parse_value(shown, text, layer.*option.member);
                      }
                    });
}

}  // namespace tightkv::detail
