// What the process was told by whoever started it.
#pragma once

#include <filesystem>
#include <string>

namespace tightkv::detail::system {

/// The value of an environment variable, in UTF-8 on Windows. Empty if it is not set.
std::string variable(const char* name);

/// Empty if the environment names none.
std::filesystem::path home_folder();

}  // namespace tightkv::detail::system
