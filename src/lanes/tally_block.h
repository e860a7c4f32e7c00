// A lane's kTally: the policy's running score for each of the oldest `tallied` tokens.
//
// The scores are floats, of which only the upper halves are kept if all the lower ones are zero.
// A token is unscored if its own queries were never seen: it was appended, or came from a store
// without its score. Its entry then has the sign bit set, or it lies past the tally's end.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <span>

#include "common/scratch.h"
#include "paging/lane.h"

namespace tightkv::detail {

inline float tally_entry(const Lane& lane, std::int64_t index) {
  if (index >= lane.tallied) return -0.0F;
  if (!lane.short_tally) return lane.attachment<float>(kTally)[index];
  return std::bit_cast<float>(std::uint32_t{lane.attachment<std::uint16_t>(kTally)[index]} << 16);
}

inline bool is_unscored(const Lane& lane, std::int64_t index) {
  return std::signbit(tally_entry(lane, index));
}

/// The first `count` entries.
std::span<float> load_tally(const Lane& lane, std::int64_t count, Scratch& scratch);

/// The lane must be under edit.
void store_tally(Pool& pool, Lane& lane, std::span<const float> tally);

}  // namespace tightkv::detail
