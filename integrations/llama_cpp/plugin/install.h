#pragma once

#include <optional>

namespace tightkv::llama {

/// Hooks the plugin into the CPU back end of the ggml that `library`, a handle from dlopen, sees.
/// Returns ggml's API version; or nothing, after one line that says why. Later calls do no more.
std::optional<int> install(void* library) noexcept;

}  // namespace tightkv::llama
