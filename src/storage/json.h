// nlohmann's JSON, used so that running out of memory is an exception like any other.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace tightkv::detail {

using Json = nlohmann::json;

/// Makes a value null without allocating. nlohmann's destructor allocates for a list or an object
/// that is not empty, and so ends the process if memory has run out.
void discard(Json& value) noexcept;

/// The owner of a tree, which it discards. Fill it in place, starting each container from
/// `Json::array()` or `Json::object()`: a temporary that has items would meet that destructor.
struct JsonDocument {
  JsonDocument() = default;  // NOLINT(bugprone-exception-escape): a null allocates nothing.

  /// Null if the text is not JSON, or is nested deeply enough to endanger the stack.
  explicit JsonDocument(std::string_view text);

  ~JsonDocument() { discard(root); }
  JsonDocument(const JsonDocument&) = delete;
  JsonDocument& operator=(const JsonDocument&) = delete;

  Json root;
};

/// Null if `object` is none, or has no such member.
const Json& member_of(const Json& object, std::string_view name);

/// A few characters of ASCII, for a message.
std::string brief(const Json& value);

}  // namespace tightkv::detail
