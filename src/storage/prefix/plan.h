// Which parts a sequence has to give, and which a hit takes. No page is touched here.
#pragma once

#include <cstdint>
#include <set>
#include <vector>

#include "cache/state.h"
#include "storage/prefix/part.h"

namespace tightkv::detail {

/// The parts of a sequence's first `length` tokens, in order. None if it has been evicted from,
/// since later tokens then differ from those of an exact prefix too.
std::vector<Part> parts_on_offer(const Steps& steps, const SequenceState& sequence,
                                 std::int64_t length);

/// Every part that a hit of at most `length` tokens might take.
std::vector<Part> parts_to_look_for(const Steps& steps, std::int64_t length);

struct HitPlan {
  std::int64_t length = 0;
  std::vector<Part> parts;  // In order.
};

/// The longest hit of at most `length` tokens that can be put together from the parts `present`.
HitPlan longest_hit(const Steps& steps, const std::set<Part>& present, std::int64_t length);

}  // namespace tightkv::detail
