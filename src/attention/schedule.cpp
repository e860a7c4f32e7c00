#include "attention/schedule.h"

#include <algorithm>

#include "common/arithmetic.h"

namespace tightkv::detail {
namespace {

// In Workload's units, of which a core does 2,000 to 4,000 a microsecond.
constexpr std::int64_t kCostWorthAThread = 16'000;

// A share starts by preparing its queries, and ends by merging their softmax. In any shape, that
// costs about what four pages do.
constexpr std::int64_t kPagesWorthAShare = 32;  // Unless that leaves a thread very few.
constexpr std::int64_t kFewestPagesInAShare = 8;
constexpr std::int64_t kPagesInALargeShare = 256;  // Beside which starting one costs nothing.
constexpr std::int64_t kCheapestPage = 2'000;

std::int64_t cost_of(const Workload& work, std::size_t pages) {
  return static_cast<std::int64_t>(pages) * work.cost_per_page;
}

/// Calls `visit(cost)` for each share. A round takes half of what is left, within limits.
template <class Visit>
void for_each_share(std::int64_t total, std::int64_t page, std::int64_t threads,
                    const Visit& visit) {
  threads = std::clamp<std::int64_t>(total / kCostWorthAThread, 1, threads);
  const std::int64_t each = total / threads + 1;
  if (threads == 1) return visit(each);
  const std::int64_t least =
      std::max({std::min(each / 4, kPagesWorthAShare * page),
                std::min(each / 2, kFewestPagesInAShare * page), kCostWorthAThread});
  const std::int64_t most = std::max(each / 8, kPagesInALargeShare * page);
  for (std::int64_t left = each; left > 0;) {
    const std::int64_t cost = left < 2 * least ? left : std::min(left / 2, most);
    for (std::int64_t i = 0; i < threads; ++i) visit(cost);
    left -= cost;
  }
}

void number_parts(std::span<Segment> segments) {
  for (std::size_t i = segments.size(); i-- > 0;) {
    const bool is_last = i + 1 == segments.size() || segments[i + 1].part == 0;
    segments[i].parts = is_last ? segments[i].part + 1 : segments[i + 1].parts;
  }
}

}  // namespace

Schedule make_schedule(std::span<const Workload> blocks, int threads, Scratch& scratch) {
  std::int64_t total = 0;
  std::int64_t page = kCheapestPage;
  for (const Workload& work : blocks) {
    total += cost_of(work, work.pages);
    page = std::max(page, work.cost_per_page);
  }
  std::size_t most_shares = 0;
  for_each_share(total, page, threads, [&](std::int64_t /*cost*/) { ++most_shares; });

  auto* segments = scratch.take<Segment>(blocks.size() + most_shares);
  auto* starts = scratch.take<std::size_t>(most_shares + 1);
  std::size_t count = 0;
  std::size_t shares = 0;
  Segment next;
  std::int64_t done = 0;
  std::int64_t goal = 0;
  for_each_share(total, page, threads, [&](std::int64_t cost) {
    goal += cost;
    // A split costs memory and a merge, which a slightly more even share is not worth.
    const std::int64_t slack = goal > total ? 0 : cost / 16;
    starts[shares] = count;
    while (next.block < blocks.size() && done + slack < goal) {
      const Workload& work = blocks[next.block];
      const bool splits = cost_of(work, work.pages) > total / threads / 24 &&
                          done + cost_of(work, work.pages - next.begin) > goal + slack;
      next.end = splits ? next.begin + ceil_div(goal - done, work.cost_per_page) : work.pages;
      done += cost_of(work, next.end - next.begin);
      segments[count++] = next;
      next = next.end == work.pages ? Segment{next.block + 1}
                                    : Segment{next.block, next.end, 0, next.part + 1};
    }
    if (count != starts[shares]) ++shares;
  });
  starts[shares] = count;
  number_parts({segments, count});
  return {{segments, count}, {starts, shares + 1}};
}

}  // namespace tightkv::detail
