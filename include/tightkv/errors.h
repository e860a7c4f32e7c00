// A call that throws leaves the cache as it was. Bad input throws std::invalid_argument, and an
// exhausted machine std::bad_alloc.
#pragma once

#include <stdexcept>

#include "tightkv/export.h"

namespace tightkv {

/// The call would take `Stats::bytes` above `CacheOptions::max_bytes`.
class TIGHTKV_API CacheFull : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A snapshot is cut short, damaged, from a newer release, or from a cache with other settings.
/// Or pages that had left memory for `CacheOptions::page_folder` are damaged.
/// A file that cannot be opened, read or written throws std::filesystem::filesystem_error instead.
class TIGHTKV_API SnapshotError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace tightkv
