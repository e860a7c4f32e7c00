// Options as people type them, in a variable, a flag or a file. This is their only parser.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

#include "cache/option_table.h"
#include "common/errors.h"

namespace tightkv::detail {

// The type of an option's member says how it is written. `shown` is its name in a refusal.
void parse_value(std::string_view shown, std::string_view text, Format& to);
void parse_value(std::string_view shown, std::string_view text, DType& to);
void parse_value(std::string_view shown, std::string_view text, bool& to);
void parse_value(std::string_view shown, std::string_view text, int& to);
void parse_value(std::string_view shown, std::string_view text, std::int64_t& to);
void parse_value(std::string_view shown, std::string_view text, std::size_t& to);
void parse_value(std::string_view shown, std::string_view text, std::string& to);
void parse_value(std::string_view shown, std::string_view text, double& to);  // A share.

/// Such as "0.1" or "1e-05", whatever the locale. None for any other text.
std::optional<double> decimal_number(std::string_view text);

template <class T>
void parse_value(std::string_view shown, std::string_view text, std::optional<T>& to) {
  T value{};
  parse_value(shown, text, value);
  to = value;
}

/// Calls `call(option)` with the table's line for `name`. Refuses a name that cannot be set by
/// text.
template <class Table, class Call>
void with_option_named(const Table& table, std::string_view name, const Call& call) {
  bool found = false;
  std::string names;
  for_each_option(table, [&](const auto& option) {
    if constexpr (!std::is_same_v<decltype(option.c_field), SeveralFields>) {
      names.append(names.empty() ? "" : ", ").append(option.name);
      if (option.name != name) return;
      found = true;
      call(option);
    }
  });
  if (!found) refuse("unknown option \"", name, "\"; use one of ", names);
}

/// Sets an option of the cache, or of all its layers.
void set_option(CacheOptions& options, std::string_view name, std::string_view text,
                std::string_view shown);

}  // namespace tightkv::detail
