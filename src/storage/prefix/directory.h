#pragma once

#include <chrono>
#include <cstddef>
#include <filesystem>
#include <memory>

#include "tightkv/prefix_store.h"

namespace tightkv::detail {

/// A file for each entry, which any number of processes may use at once. A file of more than
/// `max_bytes` is passed over.
std::shared_ptr<PrefixBackend> directory_backend(const std::filesystem::path& directory,
                                                 std::size_t max_bytes,
                                                 std::chrono::duration<double> timeout);

}  // namespace tightkv::detail
