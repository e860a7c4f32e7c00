#include "storage/json.h"

namespace tightkv::detail {

/// Receives the events of nlohmann's parser. Returning false stops it.
class Json::Builder {
 public:
  bool null() { return add({}); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(std::int64_t value) { return add(value); }
  bool number_unsigned(std::uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(const std::string& value) { return add(value); }
  static bool binary(const Scalar::binary_t& /*value*/) { return false; }

  bool start_object(std::size_t /*size*/) { return open(Object()); }
  bool start_array(std::size_t /*size*/) { return open(List()); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(const std::string& name) {
    open_.back().next_name = name;
    return true;
  }

  static bool parse_error(std::size_t /*offset*/, const std::string& /*token*/,
                          const std::exception& /*error*/) {
    return false;
  }

  Json result;

 private:
  static constexpr std::size_t kDeepest = 16;

  struct Unfinished {
    Json container;
    std::string next_name;
  };

  bool open(Json container) {
    open_.emplace_back().container = std::move(container);
    return open_.size() <= kDeepest;
  }

  bool close() {
    Json finished = std::move(open_.back().container);
    open_.pop_back();
    return add(std::move(finished));
  }

  bool add(Json value) {
    if (open_.empty()) {
      result = std::move(value);
    } else if (auto* list = std::get_if<List>(&open_.back().container.value_)) {
      list->push_back(std::move(value));
    } else {
      std::get<Object>(open_.back().container.value_)[open_.back().next_name] = std::move(value);
    }
    return true;
  }

  std::vector<Unfinished> open_;
};

Json Json::parse(std::string_view text) {
  Builder builder;
  return Scalar::sax_parse(text, &builder) ? std::move(builder.result) : Json();
}

std::string Json::text() const {
  std::string items;
  const auto add = [&](const std::string& item) { items.append(items.empty() ? "" : ",") += item; };
  if (list() != nullptr) {
    for (const Json& value : *list()) add(value.text());
    return '[' + items + ']';
  }
  if (object() != nullptr) {
    for (const auto& [name, value] : *object()) add(Scalar(name).dump() + ':' + value.text());
    return '{' + items + '}';
  }
  return scalar().dump();
}

std::string Json::brief() const {
  constexpr std::size_t kLongest = 80;
  if (list() != nullptr) return "a list";
  if (object() != nullptr) return "set";
  if (scalar().is_null()) return "none";
  const std::string ascii = scalar().dump(-1, ' ', true);
  return ascii.size() <= kLongest ? ascii : ascii.substr(0, kLongest) + "...";
}

const Json::Scalar& Json::scalar() const {
  static const Scalar null;
  const auto* held = std::get_if<Scalar>(&value_);
  return held != nullptr ? *held : null;
}

const Json& Json::operator[](std::string_view name) const {
  static const Json null;
  if (object() == nullptr) return null;
  const auto found = object()->find(name);
  return found != object()->end() ? found->second : null;
}

bool Json::operator==(const Json& other) const { return value_ == other.value_; }

}  // namespace tightkv::detail
