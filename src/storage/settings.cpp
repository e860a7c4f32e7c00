#include "storage/settings.h"

#include <algorithm>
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
  Json::List frequencies;
  for (const double frequency : rope->inv_freq) {
    int exponent = 0;
    const double units = std::round(std::ldexp(std::frexp(frequency, &exponent), significant_bits));
    frequencies.emplace_back(std::ldexp(units, exponent - significant_bits));
  }
  return Json::Object{{"inv_freq", frequencies}, {"interleaved", rope->interleaved}};
}

Json describe(const std::optional<Policy>& policy) {
  if (!policy) return {};
  return Json::Object{
      {"name", policy->name},
      {"parameters", Json::Object(policy->parameters.begin(), policy->parameters.end())},
      {"share", policy->share ? Json(name_of(*policy->share)) : Json()}};
}

Json::Object describe(const LayerOptions& layer, int rope_bits) {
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
  std::map<std::string, Json::List> per_layer;
  for (const LayerOptions& layer : options.layers) {
    for (auto& [name, value] : describe(layer, rope_bits))
      per_layer[name].push_back(std::move(value));
  }
  Json::Object settings{{"identity", options.identity},       {"layers", options.layers.size()},
                        {"dtype", name_of(options.dtype)},    {"shift_sinks", options.shift_sinks},
                        {"policy", describe(options.policy)}, {"budget", or_null(options.budget)}};
  for (const auto& [name, values] : per_layer) {
    const bool same = std::equal(values.begin() + 1, values.end(), values.begin());
    settings[name] = same ? values.front() : Json(values);
  }
  try {
    return Json(settings).text();
  } catch (const Json::Scalar::type_error&) {
    refuse("identity is not valid UTF-8, so it cannot be saved; write a digest in hexadecimal");
  }
}

bool within_tolerance(const Json::Scalar& saved, const Json::Scalar& own) {
  return saved.is_number() && own.is_number() &&
         std::abs(saved.get<double>() - own.get<double>()) <=
             kRopeTolerance * std::abs(own.get<double>());
}

/// Says where `saved` first differs from `own`, or nothing.
std::string difference(const std::string& path, const Json& saved, const Json& own) {
  if (saved.object() != nullptr && own.object() != nullptr) {
    for (const Json::Object* object : {own.object(), saved.object()}) {
      for (const auto& [name, value] : *object) {
        std::string found =
            difference(message(path, ".", name.substr(0, 40)), saved[name], own[name]);
        if (!found.empty()) return found;
      }
    }
    return {};
  }
  const Json::List* there = saved.list();
  const Json::List* here = own.list();
  if (there != nullptr && here != nullptr && there->size() != here->size()) {
    return message(path, " has ", there->size(), " values there and ", here->size(), " here");
  }
  if (here != nullptr || (there != nullptr && path.find_first_of(".[") == std::string::npos)) {
    // One value stands for a list that has it for every layer.
    const std::size_t count = (here != nullptr ? here : there)->size();
    for (std::size_t i = 0; i < count; ++i) {
      std::string found =
          difference(message(path, "[", i, "]"), there != nullptr ? (*there)[i] : saved,
                     here != nullptr ? (*here)[i] : own);
      if (!found.empty()) return found;
    }
    if (count != 0) return {};
  }
  if (saved == own || (path.starts_with("rope") && within_tolerance(saved.scalar(), own.scalar())))
    return {};
  return message(path, " is ", saved.brief(), " there and ", own.brief(), " here");
}

}  // namespace

Settings::Settings(const CacheOptions& options)
    : text_(describe(options, kExactRopeBits)),
      portable_text_(describe(options, kPortableRopeBits)) {}

void Settings::check(std::string_view saved_text) const {
  if (saved_text == text_) return;
  const Json saved = Json::parse(saved_text);
  const Json own = Json::parse(text_);
  if (saved.object() == nullptr || saved.object()->size() != own.object()->size()) {
    reject_damaged("its settings are not the ", own.object()->size(), " that are expected");
  }
  std::string differences;
  for (const auto& [name, value] : *own.object()) {
    const std::string found = difference(name, saved[name], value);
    if (!found.empty()) differences.append(differences.empty() ? "" : ", ").append(found);
  }
  if (differences.empty()) return;
  reject("comes from another kind of cache: ", differences,
         "; load it into a cache with the same model and settings");
}

}  // namespace tightkv::detail
