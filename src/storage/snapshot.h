// Writing and reading the contents of a snapshot. See docs/snapshot-format.md.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "storage/contents.h"
#include "storage/settings.h"
#include "storage/streams.h"

namespace tightkv::detail {

void write_snapshot(Sink& sink, const CacheState& cache, const Settings& settings,
                    const Contents& contents, std::span<const std::byte> extra);

/// Throws SnapshotError or CacheFull. Whatever the source holds, what it returns is safe to use.
/// A step of a prefix may have the default policy's tally, whatever the cache's policy.
PendingContents read_snapshot(const Source& source, CacheState& cache, const Settings& settings,
                              std::vector<std::byte>& extra, bool is_step = false);

/// From the header alone, with defaults filled in. Throws SnapshotError.
std::string read_snapshot_settings(const Source& source);

}  // namespace tightkv::detail
