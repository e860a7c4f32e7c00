// Divides attention among threads. All the work is laid end to end and cut into shares, so one long
// lane, or lanes of very different lengths, keep every thread busy.
//
// Shares come in rounds of one for each thread, and go to whichever thread is free. Those of a
// round are equal, and the last rounds are small, so that nobody waits long for a slow core.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "common/scratch.h"

namespace tightkv::detail {

/// The pages that a block of query rows sees.
struct Workload {
  std::size_t pages = 0;
  std::int64_t cost_per_page = 0;  // About the multiplications per token; above 0.
};

/// The pages [begin, end) of one block.
struct Segment {
  std::size_t block = 0;
  std::size_t begin = 0;
  std::size_t end = 0;
  std::size_t part = 0;  // Its number among the block's `parts` segments.
  std::size_t parts = 0;
};

struct Schedule {
  std::span<Segment> segments;  // In the order of the blocks, each of which has at least one.
  std::span<std::size_t> share_starts;  // Indices into `segments`, and its size last.

  [[nodiscard]] std::size_t shares() const { return share_starts.size() - 1; }
};

Schedule make_schedule(std::span<const Workload> blocks, int threads, Scratch& scratch);

}  // namespace tightkv::detail
