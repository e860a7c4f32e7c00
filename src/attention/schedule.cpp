#include "attention/schedule.h"

#include <algorithm>

#include "common/arithmetic.h"

namespace tightkv::detail {
namespace {

// In Workload's units, of which a core does about 4,000 a microsecond.
constexpr std::int64_t kCostWorthAThread = 16'000;
constexpr std::int64_t kCostWorthAnotherShare = 250'000;
// More shares than threads let a fast thread make up for a slow one.
constexpr std::int64_t kMostSharesPerThread = 32;

std::int64_t cost_of(const Workload& work, std::size_t pages) {
  return static_cast<std::int64_t>(pages) * work.cost_per_page;
}

std::int64_t count_shares(std::int64_t cost, std::int64_t threads) {
  if (cost < threads * kCostWorthAThread)
    return std::max<std::int64_t>(cost / kCostWorthAThread, 1);
  if (threads == 1) return 1;
  return threads * std::clamp<std::int64_t>(cost / (threads * kCostWorthAnotherShare), 1,
                                            kMostSharesPerThread);
}

}  // namespace

Schedule make_schedule(std::span<const Workload> blocks, int threads, Scratch& scratch) {
  std::int64_t total = 0;
  for (const Workload& work : blocks) total += cost_of(work, work.pages);
  const std::int64_t shares = count_shares(total, threads);
  const std::int64_t share_cost = total / shares + 1;

  auto* segments = scratch.take<Segment>(blocks.size() + shares);
  auto* starts = scratch.take<std::size_t>(shares + 1);
  std::size_t segment_count = 0;
  std::size_t share_count = 0;
  std::int64_t done = 0;
  std::int64_t share_end = 0;
  for (std::size_t index = 0; index < blocks.size(); ++index) {
    const Workload& work = blocks[index];
    // Splitting costs memory and a merge, which a small part of a thread's work is not worth.
    const bool splittable = cost_of(work, work.pages) > total / threads / 24;
    std::size_t begin = 0;
    do {
      if (done >= share_end) {
        starts[share_count++] = segment_count;
        share_end = (done / share_cost + 1) * share_cost;
      }
      const auto room = static_cast<std::size_t>(ceil_div(share_end - done, work.cost_per_page));
      const std::size_t end = splittable ? std::min(work.pages, begin + room) : work.pages;
      segments[segment_count++] = {index, begin, end};
      done += cost_of(work, end - begin);
      begin = end;
    } while (begin < work.pages);
  }
  starts[share_count] = segment_count;
  return {{segments, segment_count}, {starts, share_count + 1}};
}

}  // namespace tightkv::detail
