#pragma once

#include <cstdint>
#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

namespace tightkv::detail {

template <class... Parts>
std::string message(const Parts&... parts) {
  std::ostringstream text;
  text.exceptions(std::ios::badbit);  // Or running out of memory would cut the text short.
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

/// Rejects bad input. Name the value, what was expected and the remedy.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Parts&... parts) {
  throw std::invalid_argument(message(parts...));
}

/// `where` follows the name, as in " of layer 3".
inline void check_range(std::string_view name, std::int64_t value, std::int64_t least,
                        std::int64_t most, std::string_view where = "") {
  if (value < least || value > most) {
    refuse(name, where, " is ", value, "; use a value from ", least, " to ", most);
  }
}

/// "a, b, c", from a table whose entries have a `name`.
template <class Table>
std::string names_in(const Table& table) {
  std::string names;
  for (const auto& entry : table) {
    names.append(names.empty() ? "" : ", ").append(entry.name);
  }
  return names;
}

template <class Table>
const auto& find_named(const Table& table, std::string_view kind, std::string_view name) {
  for (const auto& entry : table) {
    if (entry.name == name) return entry;
  }
  refuse("unknown ", kind, " \"", name, "\"; use one of ", names_in(table));
}

}  // namespace tightkv::detail
