#include "storage/settings.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "eviction/defaults.h"
#include "eviction/select.h"
#include "formats/dtype.h"
#include "formats/format.h"
#include "storage/setting_table.h"
#include "storage/settings_difference.h"

namespace tightkv::detail {
namespace {

constexpr int kPortableRopeBits = 8;

void to_setting(const Rope& rope, Json& value);
void to_setting(const Policy& policy, Json& value);
void to_setting(Format format, Json& value) { value = info_of(format).name; }
void to_setting(DType dtype, Json& value) { value = name_of(dtype); }
void to_setting(Share share, Json& value) { value = name_of(share); }
void to_setting(const std::string& text, Json& value) { value = text; }

template <class Number>
void to_setting(const Number& number, Json& value) {
  static_assert(std::is_arithmetic_v<Number>, "give this type a to_setting of its own");
  value = number;
}

void to_setting(const std::vector<double>& numbers, Json& value) {
  value = Json::array();
  for (const double number : numbers) value.push_back(number);
}

void to_setting(const std::map<std::string, double>& numbers, Json& value) {
  value = Json::object();
  for (const auto& [name, number] : numbers) value[name] = number;
}

template <class T>
void to_setting(const std::optional<T>& option, Json& value) {
  if (option) to_setting(*option, value);
}

template <auto kMember, class Options>
void of(const Options& options, Json& value) {
  to_setting(options.*kMember, value);
}

/// One value for all layers, or a list if they differ.
template <auto kMember>
void of_layers(const CacheOptions& options, Json& value) {
  JsonDocument list;
  list.root = Json::array();
  for (const LayerOptions& layer : options.layers) of<kMember>(layer, list.root.emplace_back());
  const bool same = std::equal(list.root.begin() + 1, list.root.end(), list.root.begin());
  value.swap(same ? list.root[0] : list.root);
}

void layer_count(const CacheOptions& options, Json& value) { value = options.layers.size(); }

template <std::size_t... kLayer, std::size_t... kCache>
constexpr auto cache_settings(std::index_sequence<kLayer...> /*layer_options*/,
                              std::index_sequence<kCache...> /*cache_options*/) {
  const auto setting = [](const auto& option, auto describe) {
    return Setting<CacheOptions>{option.name, describe, option.if_absent, option.written};
  };
  return std::array{
      Setting<CacheOptions>{"layers", layer_count},
      setting(get<kLayer>(kLayerOptions), &of_layers<get<kLayer>(kLayerOptions).member>)...,
      setting(get<kCache>(kCacheOptions), &of<get<kCache>(kCacheOptions).member, CacheOptions>)...};
}

constexpr auto kCacheSettings =
    cache_settings(std::make_index_sequence<std::tuple_size_v<decltype(kLayerOptions)>>(),
                   std::make_index_sequence<std::tuple_size_v<decltype(kCacheOptions)>>());

// To add a setting, add {name, member, default} to its table. Never change a line that is released.

constexpr auto kPolicySettings = std::to_array<Setting<Policy>>({
    {"name", of<&Policy::name>},
    {"parameters", of<&Policy::parameters>, "{}", Written::kAlways},
    {"share", of<&Policy::share>, "null", Written::kAlways},
    {"summaries", of<&Policy::summaries>, "0"},
});

constexpr auto kRopeSettings = std::to_array<Setting<Rope>>({
    {"inv_freq", of<&Rope::inv_freq>},
    {"interleaved", of<&Rope::interleaved>, "false", Written::kAlways},
});

void to_setting(const Rope& rope, Json& value) { write_settings(kRopeSettings, rope, value); }
void to_setting(const Policy& policy, Json& value) {
  write_settings(kPolicySettings, policy, value);
}

/// Visits the object of a setting, or that of each layer.
template <class Call>
void for_each_object(Json& setting, const Call& call) {
  if (setting.is_object()) call(setting);
  if (!setting.is_array()) return;
  for (Json& layer : setting) {
    if (layer.is_object()) call(layer);
  }
}

void complete(Json& settings) {
  if (!settings.is_object()) reject_damaged("its settings are not a JSON object");
  complete_settings(kCacheSettings, "", settings);
  for_each_object(settings["policy"],
                  [](Json& policy) { complete_settings(kPolicySettings, "policy.", policy); });
  for_each_object(settings["rope"],
                  [](Json& rope) { complete_settings(kRopeSettings, "rope.", rope); });
}

double with_significant_bits(double number, int bits) {
  int exponent = 0;
  const double units = std::round(std::ldexp(std::frexp(number, &exponent), bits));
  return std::ldexp(units, exponent - bits);
}

}  // namespace

Settings::Settings(const CacheOptions& options) {
  JsonDocument settings;
  write_settings(kCacheSettings, options, settings.root);
  try {
    text_ = settings.root.dump();
  } catch (const Json::type_error&) {
    refuse("identity is not valid UTF-8, so it cannot be saved; write a digest in hexadecimal");
  }
}

Settings Settings::of_prefixes(CacheOptions options) {
  options.policy.reset();
  options.budget.reset();
  return Settings(options);
}

Settings Settings::of_store(CacheOptions options) {
  if (options.policy) options.policy->summaries = 0;
  return Settings(options);
}

std::string Settings::portable_text() const {
  JsonDocument settings(text_);
  for_each_object(settings.root["rope"], [](Json& rope) {
    for (Json& frequency : rope["inv_freq"]) {
      frequency = with_significant_bits(frequency.get<double>(), kPortableRopeBits);
    }
  });
  return settings.root.dump();
}

void Settings::check(std::string_view saved_text) const {
  if (saved_text == text_) return;
  JsonDocument saved(saved_text);
  JsonDocument own(text_);
  complete(saved.root);
  complete(own.root);
  // What was saved without summaries loses nothing in a cache that makes them.
  Json& policy = saved.root["policy"];
  if (policy.is_object() && policy["summaries"] == 0 && own.root["policy"].is_object()) {
    own.root["policy"]["summaries"] = 0;
  }
  // Nor does what was saved under the default policy's name, in a cache that names none.
  if (policy.is_object() && own.root["policy"].is_null() &&
      policy["name"] == std::string(kDefaultPolicy) && policy["parameters"].empty() &&
      policy["share"].is_null()) {
    own.root["policy"] = policy;
  }
  const std::string differences = settings_difference(saved.root, own.root);
  if (differences.empty()) return;
  reject("comes from another kind of cache: ", differences,
         "; load it into a cache with the same model and settings");
}

std::string with_defaults(std::string_view saved_text) {
  JsonDocument saved(saved_text);
  complete(saved.root);
  return saved.root.dump();
}

}  // namespace tightkv::detail
