#pragma once

#include <optional>

namespace tightkv::llama {

/// Hooks the plugin into the CPU back end of the ggml that the code at `caller` uses.
/// Returns ggml's API version; or nothing, after one line that says why, or if another copy of the
/// plugin was there first. Later calls do no more.
std::optional<int> install(const void* caller) noexcept;

}  // namespace tightkv::llama
