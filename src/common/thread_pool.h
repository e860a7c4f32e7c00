// The library's own threads, for where OpenMP is missing or unsafe.
#pragma once

namespace tightkv::detail {

/// Calls `work(argument)` on this thread, and on up to `helpers` others that come free before it
/// returns here. Then waits for those. Any number of threads may call this at once.
void share_with_pool(int helpers, void (*work)(void*) noexcept, void* argument);

}  // namespace tightkv::detail
