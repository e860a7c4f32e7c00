// For an engine whose layers each count for themselves, and which stores a step after attending.
#pragma once

#include <cstdint>
#include <vector>

#include "common/position_range.h"
#include "tightkv/cache.h"

namespace tightkv::detail {

/// Gives what `Sequence::attend` would with `k` and `v`, but keeps nothing.
void attend_without_storing(const Sequence& sequence, int layer, const Tensor& q, const Tensor& k,
                            const Tensor& v, const MutableTensor& out,
                            const AttendOptions& options);

/// `Sequence::remove` in one layer. Protected positions stay as they are.
void remove_from_layer(Sequence& sequence, int layer, std::int64_t start, std::int64_t stop,
                       bool closing);

/// The runs of consecutive positions that one head holds, oldest first, in or out of its window.
std::vector<PositionRange> runs_held(const Sequence& sequence, int layer, int head);

}  // namespace tightkv::detail
