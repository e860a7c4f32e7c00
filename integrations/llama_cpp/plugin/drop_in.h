// ggml opens each libggml-cpu-*.so in its folder, and loads the one with the highest score. Under
// such a name the plugin outbids the variants of the CPU back end, and then loads the best of them.
#pragma once

namespace tightkv::llama {

/// Whether the plugin's file has that name.
bool is_drop_in() noexcept;

/// Whether there is a CPU back end beside it, in a folder that belongs to the host. `caller` is an
/// address in ggml's loader.
bool can_stand_in(const void* caller) noexcept;

/// Has ggml load that back end, and reads the settings beside it. Returns false, after one line
/// that says why, if the host must keep its own cache.
bool stand_in(const void* caller) noexcept;

}  // namespace tightkv::llama
