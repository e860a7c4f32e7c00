#include <gtest/gtest.h>

#include <atomic>
#include <thread>

#include "attention/schedule.h"
#include "common/thread_pool.h"
#include "reference.h"

namespace tightkv::test {
namespace {

TEST(Schedule, SharesAreEqualHoweverLanesDiffer) {
  for (const std::vector<std::size_t>& lanes :
       {std::vector<std::size_t>{1000}, {100, 1000, 100}, {0, 30, 300, 0}}) {
    std::vector<detail::Workload> blocks;
    std::size_t total = 0;
    for (const std::size_t pages : lanes) {
      blocks.push_back({pages, 2048});
      total += pages;
    }
    detail::Scratch scratch;
    const detail::Schedule schedule = make_schedule(blocks, 4, scratch);
    ASSERT_EQ(schedule.shares() % 4, 0U);
    std::vector<std::size_t> covered(lanes.size());
    for (std::size_t share = 0; share < schedule.shares(); ++share) {
      double pages = 0;
      for (auto i = schedule.share_starts[share]; i < schedule.share_starts[share + 1]; ++i) {
        const detail::Segment& segment = schedule.segments[i];
        EXPECT_EQ(std::exchange(covered[segment.block], segment.end), segment.begin);
        pages += static_cast<double>(segment.end - segment.begin);
      }
      EXPECT_NEAR(pages, static_cast<double>(total) / static_cast<double>(schedule.shares()), 1.5);
    }
    EXPECT_EQ(covered, lanes);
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
