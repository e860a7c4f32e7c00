#pragma once

#include "tightkv/cache.h"

namespace tightkv::detail {

/// Says that the cache's allocator hands out memory from `system::map`, so that large holes in its
/// slabs can go back to the system. No other call may be using the cache.
void allow_discarding(const Cache& cache);

}  // namespace tightkv::detail
