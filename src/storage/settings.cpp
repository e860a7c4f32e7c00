#include "storage/settings.h"

#include <cmath>
#include <limits>

#include "eviction/select.h"
#include "formats/dtype.h"
#include "formats/format.h"
#include "storage/json.h"
#include "storage/streams.h"

namespace tightkv::detail {
namespace {

constexpr double kRopeTolerance = 1e-6;  // Relative: a few of float32's last places.
constexpr int kPortableRopeBits = 8;
constexpr int kExactRopeBits = std::numeric_limits<double>::digits;

template <class T>
Json or_null(const std::optional<T>& value) {
  return value ? Json(*value) : Json();
}

Json describe(const std::optional<Rope>& rope, int significant_bits) {
  if (!rope) return {};
  std::vector<double> frequencies = rope->inv_freq;
  for (double& frequency : frequencies) {
    int exponent = 0;
    const double units = std::round(std::ldexp(std::frexp(frequency, &exponent), significant_bits));
    frequency = std::ldexp(units, exponent - significant_bits);
  }
  return {{"inv_freq", frequencies}, {"interleaved", rope->interleaved}};
}

Json describe(const std::optional<Policy>& policy) {
  if (!policy) return {};
  return {{"name", policy->name},
          {"parameters", policy->parameters},
          {"share", policy->share ? Json(name_of(*policy->share)) : Json()}};
}

Json describe(const LayerOptions& layer, int rope_bits) {
  return {{"kv_heads", layer.kv_heads},
          {"head_dim", layer.head_dim},
          {"value_dim", or_null(layer.value_dim)},
          {"format", info_of(layer.format).name},
          {"value_format", info_of(layer.value_format.value_or(layer.format)).name},
          {"recent", layer.recent},
          {"sinks", or_null(layer.sinks)},
          {"window", or_null(layer.window)},
          {"rope", describe(layer.rope, rope_bits)}};
}

std::string describe(const CacheOptions& options, int rope_bits) {
  Json settings;
  for (const LayerOptions& layer : options.layers) {
    Json own = describe(layer, rope_bits);
    for (const auto& item : own.items()) settings[item.key()].push_back(std::move(item.value()));
  }
  for (Json& values : settings) {
    const auto same = [&](const Json& value) { return value == values.front(); };
    if (std::all_of(values.begin(), values.end(), same)) values = Json(values.front());
  }
  settings.update({{"identity", options.identity},
                   {"layers", options.layers.size()},
                   {"dtype", name_of(options.dtype)},
                   {"shift_sinks", options.shift_sinks},
                   {"policy", describe(options.policy)},
                   {"budget", or_null(options.budget)}});
  try {
    return settings.dump();
  } catch (const Json::type_error&) {
    refuse("identity is not valid UTF-8, so it cannot be saved; write a digest in hexadecimal");
  }
}

/// Says where `saved` first differs from `own`, or nothing. It recurses only as deep as `own` goes.
std::string difference(const std::string& path, const Json& saved, const Json& own) {
  if (saved.is_object() && own.is_object()) {
    for (const Json* object : {&own, &saved}) {
      for (const auto& item : object->items()) {
        const std::string& name = item.key();
        std::string found = difference(message(path, ".", name.substr(0, 40)), member(saved, name),
                                       member(own, name));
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
    const std::size_t count = own.is_array() ? own.size() : saved.size();
    for (std::size_t i = 0; i < count; ++i) {
      std::string found =
          difference(message(path, "[", i, "]"), saved.is_array() ? saved[i] : saved,
                     own.is_array() ? own[i] : own);
      if (!found.empty()) return found;
    }
    if (count != 0) return {};
  }
  const bool close = path.starts_with("rope") && saved.is_number() && own.is_number() &&
                     std::abs(saved.get<double>() - own.get<double>()) <=
                         kRopeTolerance * std::abs(own.get<double>());
  if (close || saved == own) return {};
  return message(path, " is ", brief(saved), " there and ", brief(own), " here");
}

}  // namespace

Settings::Settings(const CacheOptions& options)
    : text_(describe(options, kExactRopeBits)),
      portable_text_(describe(options, kPortableRopeBits)) {}

void Settings::check(std::string_view saved_text) const {
  if (saved_text == text_) return;
  const Json saved = parse_json(saved_text);
  const Json own = parse_json(text_);
  if (!saved.is_object() || saved.size() != own.size()) {
    reject_damaged("its settings are not the ", own.size(), " that are expected");
  }
  std::string differences;
  for (const auto& item : own.items()) {
    const std::string found = difference(item.key(), member(saved, item.key()), item.value());
    if (!found.empty()) differences.append(differences.empty() ? "" : ", ").append(found);
  }
  if (differences.empty()) return;
  reject("comes from another kind of cache: ", differences,
         "; load it into a cache with the same model and settings");
}

}  // namespace tightkv::detail
