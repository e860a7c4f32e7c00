// JSON values. nlohmann's library parses the text and holds the scalars, but not the lists and
// objects: it allocates while destroying those, which ends the process if memory has run out.
#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace tightkv::detail {

class Json {
 public:
  using Scalar = nlohmann::json;
  using List = std::vector<Json>;
  using Object = std::map<std::string, Json, std::less<>>;

  Json() = default;
  Json(List list) : value_(std::in_place_type<List>, std::move(list)) {}
  Json(Object object) : value_(std::in_place_type<Object>, std::move(object)) {}
  Json(std::string_view text) : value_(std::in_place_type<Scalar>, std::string(text)) {}
  Json(const std::string& text) : Json(std::string_view(text)) {}

  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  Json(Number number) : value_(std::in_place_type<Scalar>, number) {}

  /// Null if the text is not JSON, or is nested deeply enough to endanger the stack.
  static Json parse(std::string_view text);

  /// Compact, with members in order of name. Throws Scalar::type_error for invalid UTF-8.
  [[nodiscard]] std::string text() const;

  /// A few characters of ASCII, for a message.
  [[nodiscard]] std::string brief() const;

  /// Null for a value of another kind.
  [[nodiscard]] const Scalar& scalar() const;
  [[nodiscard]] const List* list() const { return std::get_if<List>(&value_); }
  [[nodiscard]] const Object* object() const { return std::get_if<Object>(&value_); }

  /// Null if there is no such member.
  const Json& operator[](std::string_view name) const;

  bool operator==(const Json& other) const;

 private:
  class Builder;

  std::variant<Scalar, List, Object> value_;
};

}  // namespace tightkv::detail
