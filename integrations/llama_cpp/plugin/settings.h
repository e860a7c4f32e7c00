// What the user has asked for: the variables, and under them the file beside an installed plugin.
#pragma once

#include <filesystem>

#include "cache/host_options.h"

namespace tightkv::llama {

/// A missing file asks for nothing. Throws std::invalid_argument, with the path and the line.
void read_settings(const std::filesystem::path& file);

/// Throws std::invalid_argument if a variable is wrong.
detail::HostOptions settings();

bool store_is_asked_for() noexcept;

}  // namespace tightkv::llama
