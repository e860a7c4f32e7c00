#include <gtest/gtest.h>

#include <atomic>
#include <numeric>
#include <thread>

#include "attention/schedule.h"
#include "common/thread_pool.h"
#include "reference.h"

namespace tightkv::test {
namespace {

constexpr std::int64_t kPageCost = 2048;  // For 4 rows of 128 channels.

/// The pages in each share. Fails unless they cover each lane once, in order.
std::vector<double> shares_for(const std::vector<std::size_t>& lanes, int threads,
                               std::int64_t page_cost = kPageCost) {
  std::vector<detail::Workload> blocks(lanes.size());
  for (std::size_t i = 0; i < lanes.size(); ++i) blocks[i] = {lanes[i], page_cost};
  detail::Scratch scratch;
  const detail::Schedule schedule = make_schedule(blocks, threads, scratch);
  std::vector<double> shares(schedule.shares());
  std::vector<std::size_t> covered(lanes.size());
  std::vector<std::size_t> parts(lanes.size());
  for (std::size_t share = 0; share < shares.size(); ++share) {
    for (auto i = schedule.share_starts[share]; i < schedule.share_starts[share + 1]; ++i) {
      const detail::Segment& segment = schedule.segments[i];
      EXPECT_EQ(std::exchange(covered[segment.block], segment.end), segment.begin);
      EXPECT_EQ(segment.part, parts[segment.block]++);
      shares[share] += static_cast<double>(segment.end - segment.begin);
    }
  }
  for (const detail::Segment& segment : schedule.segments)
    EXPECT_EQ(segment.parts, parts[segment.block]);
  EXPECT_EQ(covered, lanes);
  EXPECT_EQ(std::count(parts.begin(), parts.end(), 0), 0);
  return shares;
}

/// When the last share ends, against a perfect division, if each goes to the first free thread.
double lateness(const std::vector<double>& shares, const std::vector<double>& speeds) {
  std::vector<double> free_at(speeds.size());
  for (const double pages : shares) {
    const auto thread = std::min_element(free_at.begin(), free_at.end()) - free_at.begin();
    free_at[thread] += pages / speeds[thread];
  }
  return *std::max_element(free_at.begin(), free_at.end()) *
         std::accumulate(speeds.begin(), speeds.end(), 0.0) /
         std::accumulate(shares.begin(), shares.end(), 0.0);
}

std::vector<std::vector<std::size_t>> long_lanes() {
  return {{2048},
          std::vector<std::size_t>(8, 256),
          {100, 3000, 100},
          {0, 30, 20'000, 0},
          std::vector<std::size_t>(300, 256)};
}

TEST(Schedule, OneOrTwoWideHeadsKeepSixteenThreadsEquallyBusyInFewShares) {
  for (const std::int64_t page_cost : {6144, 12'288, 26'112, 108'800}) {
    for (const auto& lanes : {std::vector<std::size_t>{500}, {500, 500}, {2048}}) {
      const std::vector<double> shares = shares_for(lanes, 16, page_cost);
      EXPECT_LT(lateness(shares, std::vector<double>(16, 1)), 1.1) << page_cost;
      EXPECT_LE(shares.size(), 3 * 16U) << page_cost;
    }
  }
}

TEST(Schedule, ThreadsGetEqualWorkHoweverLanesDiffer) {
  for (const int threads : {2, 3, 8, 16, 64}) {
    for (const auto& lanes : long_lanes()) {
      EXPECT_LT(lateness(shares_for(lanes, threads), std::vector<double>(threads, 1)), 1.1)
          << threads << " threads, " << lanes.size() << " lanes";
    }
  }
}

/// One equal share for each thread would be 1.5 times as late.
TEST(Schedule, SlowCoresDoNotHoldUpFastOnes) {
  for (const int threads : {2, 8, 16, 64}) {
    std::vector<double> speeds(threads, 1);
    std::fill_n(speeds.begin(), threads / 2, 0.5);
    for (const auto& lanes : long_lanes()) {
      EXPECT_LT(lateness(shares_for(lanes, threads), speeds), 1.25)
          << threads << " threads, " << lanes.size() << " lanes";
    }
  }
}

TEST(Schedule, CoversLanesOfAnyLength) {
  std::mt19937 generator(0);
  for (int trial = 0; trial < 300; ++trial) {
    std::vector<std::size_t> lanes(1 + generator() % 9);
    for (std::size_t& pages : lanes) pages = generator() % (1U << trial % 11);
    EXPECT_FALSE(shares_for(lanes, static_cast<int>(1 + generator() % 70)).empty());
  }
}

/// A parallel-for that counts its uses, and starts a thread for each task.
ParallelFor counted_threads(int& uses) {
  return {[](void* context, std::size_t count, ParallelFor::Task task, void* argument) {
            ++*static_cast<int*>(context);
            std::vector<std::thread> threads;
            for (std::size_t i = 0; i < count; ++i) threads.emplace_back(task, argument, i);
            for (std::thread& thread : threads) thread.join();
          },
          &uses};
}

TEST(Threads, TheEmbeddersAreUsedForLongContextsOnly) {
  int uses = 0;
  const LayerOptions layer{.kv_heads = 1, .head_dim = 64};
  const Cache cache({.layers = {layer}, .threads = 3, .parallel_for = counted_threads(uses)});
  Sequence sequence = cache.sequence();
  Step(0, 16, layer, 3).attend(sequence);
  EXPECT_EQ(uses, 0);
  const Step history(1, 4000, layer);
  sequence.append(0, history.k.in(), history.v.in());
  uses = 0;
  Step step(2, 1, layer, 8);
  const std::vector<double> expected = expected_output(sequence, layer, step);
  EXPECT_LT(relative_error(step.attend(sequence), expected), 0.02);
  EXPECT_EQ(uses, 1);
}

TEST(Threads, ManyPartsOfOneLaneMergeToTheSameBitsEachTime) {
  const LayerOptions layer{.kv_heads = 1, .head_dim = 64};
  const Step history(1, 3000, layer);
  for (const int threads : {3, 7, 13}) {
    int uses = 0;
    const Cache cache(
        {.layers = {layer}, .threads = threads, .parallel_for = counted_threads(uses)});
    Sequence sequence = cache.sequence();
    sequence.append(0, history.k.in(), history.v.in());
    Step step(2, 4, layer, 8);
    Sequence twin = sequence.fork();
    const std::vector<double> expected = expected_output(sequence, layer, step);
    const std::vector<float> first = step.attend(sequence);
    EXPECT_LT(relative_error(first, expected), 0.02);
    EXPECT_EQ(step.attend(twin), first);
  }
}

template <class Work>
void on_four_threads(const Work& work) {
  std::vector<std::thread> threads(4);
  for (std::thread& thread : threads) thread = std::thread(work);
  for (std::thread& thread : threads) thread.join();
}

TEST(Threads, ForksThatSharePagesWorkAtOnce) {
  const LayerOptions layer{.kv_heads = 2, .head_dim = 32, .format = Format::kInt4, .recent = 8};
  const Cache cache({.layers = {layer}, .policy = Policy{.name = "h2o"}, .threads = 2});
  Sequence parent = cache.sequence();
  Step(0, 400, layer).attend(parent);
  PrefixStore store(cache);
  const std::vector<std::int64_t> tokens(400, 7);
  const auto go_on = [&] {
    Sequence fork = parent.fork();
    store.put(tokens, fork);
    fork.rollback(3);
    Sequence found = store.get(tokens);
    for (int i = 0; i < 8; ++i) Step(i, 1 + 9 * i, layer, 4).attend(i % 2 == 0 ? fork : found);
    fork.evict(0.5);
    return std::pair(contents(cache, cache.from_bytes(fork.to_bytes())), contents(cache, found));
  };
  const auto alone = go_on();
  on_four_threads([&] { EXPECT_EQ(go_on(), alone); });
}

TEST(Threads, CallsOnOneSequenceTakeTurns) {
  const LayerOptions layer{.kv_heads = 1, .head_dim = 32, .recent = 8};
  const Cache cache({.layers = {layer}});
  Sequence shared = cache.sequence();
  on_four_threads([&] {
    for (int i = 0; i < 30; ++i) Step(i, 3, layer).attend(shared);
  });
  EXPECT_EQ(shared.read(0, 0).positions.size(), 4U * 30 * 3);
}

TEST(ThreadPool, EveryCallerGetsItsHelpersAndWaitsForThem) {
  struct Meeting {
    std::atomic<int> arrived{0};
    std::atomic<int> left{0};
  };
  on_four_threads([] {
    for (int round = 0; round < 10; ++round) {
      Meeting meeting;
      const auto meet = [](void* argument) noexcept {
        auto& shared = *static_cast<Meeting*>(argument);
        for (++shared.arrived; shared.arrived < 2;) std::this_thread::yield();
        ++shared.left;
      };
      detail::share_with_pool(1, meet, &meeting);
      EXPECT_EQ(meeting.left, 2);
    }
  });
}

}  // namespace
}  // namespace tightkv::test
