#include "storage/settings_difference.h"

#include <cmath>

#include "storage/reject.h"

namespace tightkv::detail {
namespace {

constexpr double kRopeTolerance = 1e-6;  // Relative: a few of float32's last places.

bool same_frequency(const Json& saved, const Json& own) {
  return saved.is_number() && own.is_number() &&
         std::abs(saved.get<double>() - own.get<double>()) <=
             kRopeTolerance * std::abs(own.get<double>());
}

std::string difference(const std::string& path, const Json& saved, const Json& own) {
  if (saved.is_object() && own.is_object()) {
    for (const Json* object : {&own, &saved}) {
      for (const auto& [name, value] : object->get_ref<const Json::object_t&>()) {
        std::string found = difference(message(path, ".", printable(name)), member_of(saved, name),
                                       member_of(own, name));
        if (!found.empty()) return found;
      }
    }
    return {};
  }
  if (saved.is_array() && own.is_array() && saved.size() != own.size()) {
    return message(path, " has ", saved.size(), " values there and ", own.size(), " here");
  }
  if (own.is_array() || (saved.is_array() && path.find_first_of(".[") == std::string::npos)) {
    // One value stands for a list that has it for every layer.
    const std::size_t count = (own.is_array() ? own : saved).size();
    for (std::size_t i = 0; i < count; ++i) {
      std::string found =
          difference(message(path, "[", i, "]"), saved.is_array() ? saved[i] : saved,
                     own.is_array() ? own[i] : own);
      if (!found.empty()) return found;
    }
    if (count != 0) return {};
  }
  const bool frequency = path.find(".inv_freq[") != std::string::npos;
  if (saved == own || (frequency && same_frequency(saved, own))) return {};
  return message(path, " is ", brief(saved), " there and ", brief(own), " here");
}

}  // namespace

std::string settings_difference(const Json& saved, const Json& own) {
  std::string differences;
  for (const auto& [name, value] : own.get_ref<const Json::object_t&>()) {
    const std::string found = difference(name, member_of(saved, name), value);
    if (!found.empty()) differences.append(differences.empty() ? "" : ", ").append(found);
  }
  return differences;
}

}  // namespace tightkv::detail
