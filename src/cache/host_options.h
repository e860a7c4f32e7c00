// The options that the user of a host, such as llama.cpp, sets through the environment.
#pragma once

#include <array>
#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "tightkv/options.h"

namespace tightkv::detail {

inline constexpr auto kHostOptions = std::to_array<std::string_view>(
    {"format", "value_format", "recent", "skip_values", "working_set", "store", "store_size"});

struct HostOptions {
  CacheOptions cache{.layers = {{}}};  // With one layer of no shape.
  std::filesystem::path store{};       // Absolute, or empty for none.
  std::optional<std::size_t> store_size{};
  bool names_format = false;
  bool names_skipping = false;

  /// The cache for a host that has been asked for quantized keys or values of its own. Each limit
  /// is the coarsest format that is as good, and stands in for the default.
  [[nodiscard]] CacheOptions cache_within(std::optional<Format> keys,
                                          std::optional<Format> values) const;
};

/// `shown` is the option's name in a refusal.
void set_host_option(HostOptions& options, std::string_view name, std::string_view text,
                     std::string_view shown);

/// "TIGHTKV_FORMAT", for "format".
std::string variable_of(std::string_view name);

/// What those variables ask for, on top of `options`. An empty one counts as unset.
HostOptions host_options(HostOptions options);

}  // namespace tightkv::detail
