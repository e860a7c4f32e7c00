#include "lanes/tally_block.h"

#include <algorithm>

namespace tightkv::detail {

std::span<float> load_tally(const Lane& lane, std::int64_t count, Scratch& scratch) {
  const std::span<float> tally(scratch.take<float>(count), count);
  const std::int64_t stored = std::min(count, lane.tallied);
  if (lane.short_tally) {
    const auto* halves = lane.attachment<std::uint16_t>(kTally);
    std::transform(halves, halves + stored, tally.begin(),
                   [](std::uint32_t half) { return std::bit_cast<float>(half << 16); });
  } else {
    std::copy_n(lane.attachment<float>(kTally), stored, tally.begin());
  }
  std::fill(tally.begin() + stored, tally.end(), -0.0F);
  return tally;
}

void store_tally(Pool& pool, Lane& lane, std::span<const float> tally) {
  std::uint32_t bits = 0;
  for (const float score : tally) bits |= std::bit_cast<std::uint32_t>(score);
  const bool is_short = (bits & 0xFFFFU) == 0;
  Pool::NewBlock block = pool.allocate(tally.size_bytes() / (is_short ? 2 : 1));
  if (is_short) {
    std::transform(tally.begin(), tally.end(), reinterpret_cast<std::uint16_t*>(block.get()),
                   [](float score) { return std::bit_cast<std::uint32_t>(score) >> 16; });
  } else {
    std::copy(tally.begin(), tally.end(), reinterpret_cast<float*>(block.get()));
  }
  lane.attach(pool, kTally, std::move(block));
  lane.tallied = std::ssize(tally);
  lane.short_tally = is_short;
}

}  // namespace tightkv::detail
