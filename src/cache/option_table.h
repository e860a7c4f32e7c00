// Every option of a cache, once. The C API, snapshots, option_text.h and the Python extension go by
// these tables. To add one, declare it in options.h, c_api.h and `Cache.__init__`, and give it a
// line here.
#pragma once

#include <cstdint>
#include <string_view>
#include <tuple>

#include "tightkv/c_api.h"
#include "tightkv/options.h"

namespace tightkv::detail {

enum class Written : std::uint8_t {
  kUnlessDefault,  // So adding the setting changes no file and no key of a cache that leaves it be.
  kAlways,         // Those of version 1, which every prefix key already depends on.
};

/// In place of a C field, for a value that C spreads over several.
struct SeveralFields {};

template <class Member, class CField>
struct Option {
  const char* name;  ///< The keyword in Python, and the setting in a snapshot.
  Member member;
  CField c_field;
  /// JSON for what a file without it means, whatever the default becomes. Empty if it is required.
  std::string_view if_absent{};
  Written written = Written::kUnlessDefault;
};

template <class Member, class CField, class... Rest>
Option(const char*, Member, CField, Rest...) -> Option<Member, CField>;

// Never change a line that is released.

inline constexpr std::tuple kLayerOptions{
    Option{"kv_heads", &LayerOptions::kv_heads, &tkv_layer_options::kv_heads},
    Option{"head_dim", &LayerOptions::head_dim, &tkv_layer_options::head_dim},
    Option{"value_dim", &LayerOptions::value_dim, &tkv_layer_options::value_dim},
    Option{"format", &LayerOptions::format, &tkv_layer_options::format},
    Option{"value_format", &LayerOptions::value_format, &tkv_layer_options::value_format},
    Option{"recent", &LayerOptions::recent, &tkv_layer_options::recent, "128", Written::kAlways},
    Option{"sinks", &LayerOptions::sinks, &tkv_layer_options::sinks},
    Option{"window", &LayerOptions::window, &tkv_layer_options::window, "null", Written::kAlways},
    Option{"rope", &LayerOptions::rope, SeveralFields{}, "null", Written::kAlways},
    Option{"latent", &LayerOptions::latent, &tkv_layer_options::latent, "false"},
};

inline constexpr std::tuple kCacheOptions{
    Option{"dtype", &CacheOptions::dtype, &tkv_cache_options::dtype},
    Option{"policy", &CacheOptions::policy, SeveralFields{}, "null", Written::kAlways},
    Option{"budget", &CacheOptions::budget, &tkv_cache_options::budget, "null", Written::kAlways},
    Option{"shift_sinks", &CacheOptions::shift_sinks, &tkv_cache_options::shift_sinks, "false",
           Written::kAlways},
    Option{"identity", &CacheOptions::identity, &tkv_cache_options::identity, R"("")",
           Written::kAlways},
};

/// These belong to one process, so no snapshot holds them.
inline constexpr std::tuple kUnsavedOptions{
    Option{"threads", &CacheOptions::threads, &tkv_cache_options::threads},
    Option{"max_bytes", &CacheOptions::max_bytes, &tkv_cache_options::max_bytes},
    Option{"skip_values", &CacheOptions::skip_values, &tkv_cache_options::skip_values},
    Option{"working_set", &CacheOptions::working_set, &tkv_cache_options::working_set},
    Option{"page_folder", &CacheOptions::page_folder, &tkv_cache_options::page_folder},
};

template <class Table, class Call>
void for_each_option(const Table& table, const Call& call) {
  std::apply([&](const auto&... option) { (call(option), ...); }, table);
}

}  // namespace tightkv::detail
