#include "cache/host_options.h"

#include <algorithm>
#include <cmath>

#include "cache/option_text.h"
#include "formats/format.h"
#include "system/environment.h"
#include "system/files.h"

namespace tightkv::detail {
namespace {

struct SizeUnit {
  std::string_view name;
  double bytes;
};

constexpr auto kSizeUnits = std::to_array<SizeUnit>({{"", 1},
                                                     {"b", 1},
                                                     {"k", 1e3},
                                                     {"kb", 1e3},
                                                     {"m", 1e6},
                                                     {"mb", 1e6},
                                                     {"g", 1e9},
                                                     {"gb", 1e9},
                                                     {"t", 1e12},
                                                     {"tb", 1e12},
                                                     {"kib", 0x1p10},
                                                     {"mib", 0x1p20},
                                                     {"gib", 0x1p30},
                                                     {"tib", 0x1p40}});

/// Below this, it is more likely that a unit was left out.
constexpr double kSmallestStore = 1e4;
constexpr double kLargestStore = 1e18;

std::size_t store_size(std::string_view shown, std::string_view text) {
  const std::string_view number = text.substr(0, text.find_first_not_of("0123456789."));
  std::string unit;
  for (const char letter : text.substr(number.size())) {
    if (letter != ' ')
      unit += letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
  }
  const auto* found = std::find_if(kSizeUnits.begin(), kSizeUnits.end(),
                                   [&](const SizeUnit& each) { return each.name == unit; });
  const double bytes =
      found != kSizeUnits.end() ? std::round(decimal_number(number).value_or(0) * found->bytes) : 0;
  if (bytes < kSmallestStore || bytes > kLargestStore)
    refuse(shown, " is \"", text, "\"; use a size of 10KB or more, such as 500MB, 1.5GiB or 20GB");
  return static_cast<std::size_t>(bytes);
}

std::filesystem::path store_folder(std::string_view shown, std::string_view text) {
  const auto refuse_as = [&](std::string_view fault) {
    refuse(shown, " is \"", text, "\", ", fault);
  };
  // It is not repeated, as it may hold a password.
  if (text.find("://") != std::string_view::npos)
    refuse(shown, " is a URL; name a folder, and fill it with `tightkv store copy`");
  if (text.empty() || text.find('\0') != std::string_view::npos)
    refuse(shown, " is no path; name a folder");
  std::filesystem::path folder = system::path_of(text);
  if (std::filesystem::path home = system::home_folder(); !home.empty() && *folder.begin() == "~")
    folder = home += system::path_of(text.substr(1));
  try {
    folder = system::whole_path(folder);
  } catch (const std::filesystem::filesystem_error&) {
    refuse_as("but the working folder is gone; give the whole path");
  }
  std::error_code error;
  const std::filesystem::file_status status = std::filesystem::status(folder, error);
  if (exists(status) && !is_directory(status)) refuse_as("which is a file; name a folder");
  if (system::others_can_write(folder))
    refuse_as(message(
        "which other users can write to, and so could change answers; name a folder of your own, ",
        system::kHowToKeepOthersOut));
  return folder;
}

/// Whether rounding already costs so much that skipping values adds little to it.
bool is_coarse(Format format) { return format != Format::kExact && format != Format::kInt8; }

}  // namespace

CacheOptions HostOptions::cache_within(std::optional<Format> keys,
                                       std::optional<Format> values) const {
  const auto within = [](Format format, bool named, std::optional<Format> limit) {
    return named ? finer(format, limit.value_or(format)) : limit.value_or(format);
  };
  CacheOptions options = cache;
  LayerOptions& layer = options.layers.front();
  const Format of_values =
      within(layer.value_format.value_or(layer.format), names_format || layer.value_format, values);
  layer.format = within(layer.format, names_format, keys);
  layer.value_format = of_values;
  if (!names_skipping) options.skip_values = is_coarse(layer.format) && is_coarse(of_values);
  if (options.working_set) options.page_folder = store.string();
  return options;
}

void set_host_option(HostOptions& options, std::string_view name, std::string_view text,
                     std::string_view shown) {
  if (name == "store") {
    options.store = store_folder(shown, text);
  } else if (name == "store_size") {
    options.store_size = store_size(shown, text);
  } else {
    set_option(options.cache, name, text, shown);
    options.names_format = options.names_format || name == "format";
    options.names_skipping = options.names_skipping || name == "skip_values";
  }
}

std::string variable_of(std::string_view name) {
  std::string variable = "TIGHTKV_";
  for (const char letter : name)
    variable += letter == '_' ? letter : static_cast<char>(letter - 'a' + 'A');
  return variable;
}

HostOptions host_options(HostOptions options) {
  for (const std::string_view name : kHostOptions) {
    const std::string variable = variable_of(name);
    const std::string text = system::variable(variable.c_str());
    if (!text.empty()) set_host_option(options, name, text, variable);
  }
  return options;
}

}  // namespace tightkv::detail
