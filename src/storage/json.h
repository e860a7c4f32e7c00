// Looking into JSON that nobody vouches for. It may be nested deep enough to overflow the stack of
// anything that recurses, so it is never copied or printed whole.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace tightkv::detail {

using Json = nlohmann::json;

/// Text that is not JSON gives a value that has no members and equals nothing.
inline Json parse_json(std::string_view text) { return Json::parse(text, nullptr, false); }

/// Null if `object` is not one, or has no such member.
inline const Json& member(const Json& object, std::string_view name) {
  static const Json null;
  const auto found = object.find(std::string(name));
  return found != object.end() ? *found : null;
}

/// A value in a few characters of ASCII, for a message.
inline std::string brief(const Json& value) {
  constexpr std::size_t kLongest = 80;
  if (value.is_null()) return "none";
  if (value.is_structured()) return value.is_array() ? "a list" : "set";
  const std::string text = value.dump(-1, ' ', true);
  return text.size() <= kLongest ? text : text.substr(0, kLongest) + "...";
}

}  // namespace tightkv::detail
