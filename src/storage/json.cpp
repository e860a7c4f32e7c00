#include "storage/json.h"

#include <vector>

#include "storage/reject.h"

namespace tightkv::detail {
namespace {

/// Puts the parser's events straight into a document. `Json::parse` would keep the unfinished tree
/// to itself, and can limit its depth only through a callback that takes quadratic time.
class DocumentFiller {
 public:
  explicit DocumentFiller(Json& root) : next_(&root) {}

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(std::int64_t value) { return add(value); }
  bool number_unsigned(std::uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(const std::string& value) { return add(value); }
  static bool binary(const Json::binary_t& /*value*/) { return false; }

  bool start_object(std::size_t /*size*/) { return open(Json::object()); }
  bool start_array(std::size_t /*size*/) { return open(Json::array()); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(const std::string& name) {
    next_ = &(*open_.back())[name];
    discard(*next_);  // Of two members with one name, the last counts.
    return true;
  }

  static bool parse_error(std::size_t /*offset*/, const std::string& /*token*/,
                          const std::exception& /*error*/) {
    return false;
  }

 private:
  static constexpr std::size_t kDeepest = 16;

  bool add(Json value) {
    if (!open_.empty() && open_.back()->is_array()) next_ = &open_.back()->emplace_back();
    *next_ = std::move(value);
    return true;
  }

  bool open(Json container) {
    add(std::move(container));
    open_.push_back(next_);
    return open_.size() <= kDeepest;
  }

  bool close() {
    open_.pop_back();
    return true;
  }

  Json* next_;
  std::vector<Json*> open_;  // Outermost first.
};

}  // namespace

void discard(Json& value) noexcept {
  if (auto* list = value.get_ptr<Json::array_t*>()) {
    for (Json& item : *list) discard(item);
  } else if (auto* object = value.get_ptr<Json::object_t*>()) {
    for (auto& member : *object) discard(member.second);
  }
  value.clear();
  value = nullptr;
}

// Delegating makes the destructor run if parsing throws.
JsonDocument::JsonDocument(std::string_view text) : JsonDocument() {
  DocumentFiller filler(root);
  if (!Json::sax_parse(text, &filler)) discard(root);
}

const Json& member_of(const Json& object, std::string_view name) {
  static const Json null;
  const auto found = object.find(name);
  return found != object.end() ? *found : null;
}

std::string brief(const Json& value) {
  if (value.is_array()) return "a list";
  if (value.is_object()) return "set";
  if (value.is_null()) return "none";
  return printable(value.dump(-1, ' ', /*ensure_ascii=*/true));
}

}  // namespace tightkv::detail
