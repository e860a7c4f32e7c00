// For an engine that numbers positions itself, and says only afterwards how it has moved keys.
#pragma once

#include <cstdint>

#include "tightkv/cache.h"

namespace tightkv::detail {

/// Lets a layer that was made without `rope` learn it. Refuses a different one once it is set. No
/// other call may be using the cache or its sequences.
void adopt_rope(const Cache& cache, int layer, const Rope& rope);

/// From now on, the keys held at positions [start, stop) behave as if embedded `by` positions
/// later, or earlier if it is negative. Positions and the length stay, and nothing is encoded
/// again.
void turn_keys(Sequence& sequence, int layer, std::int64_t start, std::int64_t stop,
               std::int64_t by);

}  // namespace tightkv::detail
