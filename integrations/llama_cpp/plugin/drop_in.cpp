#include "plugin/drop_in.h"

#include <filesystem>
#include <string>

#include "host/abi.h"
#include "plugin/messages.h"
#include "plugin/settings.h"
#include "system/libraries.h"

namespace tightkv::llama {
namespace {

namespace fs = std::filesystem;
namespace system = detail::system;

fs::path own_file() { return system::file_holding(reinterpret_cast<const void*>(&own_file)); }

std::string module_named(std::string_view name) {
  return std::string(system::kModulePrefix).append(name).append(system::kModuleSuffix);
}

bool is_same_folder(const fs::path& one, const fs::path& other) {
  std::error_code error;
  return fs::equivalent(one, other, error);
}

/// ggml looks in the working folder too, where anyone may have left anything.
bool is_only_working_folder(const fs::path& folder, const void* caller) {
  return is_same_folder(folder, ".") &&
         !is_same_folder(folder, system::program_file().parent_path()) &&
         !is_same_folder(folder, system::file_holding(caller).parent_path());
}

/// The file that ggml would have chosen without the plugin, or none.
fs::path best_cpu_backend(const fs::path& own) {
  const std::string start = std::string(system::kModulePrefix) + "ggml-cpu-";
  const fs::path only = own.parent_path() / module_named("ggml-cpu");
  fs::path best = fs::exists(only) ? only : fs::path();
  int highest = 0;
  for (const fs::directory_entry& entry : fs::directory_iterator(own.parent_path())) {
    const std::string name = entry.path().filename().string();
    std::error_code error;
    // A spare copy of the plugin, under a longer name, is no back end.
    if (!name.starts_with(start) || name.starts_with(start + "tightkv") ||
        !name.ends_with(system::kModuleSuffix) || !entry.is_regular_file(error))
      continue;
    if (const int score = system::call_in_library(entry, "ggml_backend_score"); score > highest) {
      highest = score;
      best = entry;
    }
  }
  return best;
}

/// Where the host is, found once: a relative path would follow the working folder.
struct Place {
  explicit Place(const void* caller)
      : load(reinterpret_cast<decltype(load)>(
            system::function_seen_from(caller, "ggml_backend_load"))),
        device_of_type(reinterpret_cast<decltype(device_of_type)>(
            system::function_seen_from(caller, "ggml_backend_dev_by_type"))),
        folder(own_file().parent_path()) {
    if (load != nullptr && device_of_type != nullptr && !is_only_working_folder(folder, caller))
      backend = best_cpu_backend(own_file());
  }

  ggml::Registry* (*load)(const char*);
  ggml::Device* (*device_of_type)(int);
  fs::path folder;
  fs::path backend;  // Empty if the plugin must stay out.
};

const Place& place_of(const void* caller) {
  static const Place place(caller);
  return place;
}

}  // namespace

bool is_drop_in() noexcept try {
  return own_file().filename() == module_named("ggml-cpu-tightkv");
} catch (const std::exception&) {
  return false;
}

bool can_stand_in(const void* caller) noexcept try {
  return !place_of(caller).backend.empty();
} catch (const std::exception& failure) {
  report({"not loading: ", explain(failure)});
  return false;
}

bool stand_in(const void* caller) noexcept try {
  const Place& place = place_of(caller);
  if (place.backend.empty()) return false;
  // Some programs load their back ends twice.
  if (place.device_of_type(ggml::kCpuDevice) == nullptr)
    place.load(system::name_for_host(place.backend).c_str());
  read_settings(place.folder / "tightkv.conf");
  return true;
} catch (const std::exception& failure) {
  report_once(std::string("leaving every layer to llama.cpp's own cache, because ")
                  .append(explain(failure)));
  return false;
}

}  // namespace tightkv::llama
