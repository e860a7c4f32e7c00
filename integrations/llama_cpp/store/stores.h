// The stores that this process uses, which are never closed: ggml may call the plugin while the
// program exits.
#pragma once

#include "storage/prefix/named/store.h"

namespace tightkv::llama {

/// The one that the settings name now. Null if they name none, or are wrong, which a line says.
detail::NamedStore* current_store() noexcept;

}  // namespace tightkv::llama
