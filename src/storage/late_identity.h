// Snapshots whose identity is given when they are written, for callers to whom it is costly: an
// adapter must read all of a model's weights to name it, and most caches are never saved.
#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "tightkv/cache.h"

namespace tightkv::detail {

/// `Sequence::save` and `Sequence::to_bytes`, with any `identity` in place of the cache's.
void save_as(const std::optional<std::string>& identity, const Sequence& sequence,
             const std::filesystem::path& path, std::span<const std::byte> extra);
std::vector<std::byte> to_bytes_as(const std::optional<std::string>& identity,
                                   const Sequence& sequence, std::span<const std::byte> extra);

}  // namespace tightkv::detail
