#include <gtest/gtest.h>

#include <thread>

#include "lanes/schedule.h"
#include "reference.h"

namespace tightkv::test {
namespace {

TEST(Schedule, SharesAreEqualHoweverLanesDiffer) {
  for (const std::vector<std::size_t>& lanes :
       {std::vector<std::size_t>{1000}, {100, 1000, 100}, {0, 30, 300, 0}}) {
    std::vector<detail::Job> jobs;
    std::size_t total = 0;
    for (const std::size_t pages : lanes) {
      jobs.push_back({pages, 2048});
      total += pages;
    }
    detail::Scratch scratch;
    const detail::Schedule schedule = make_schedule(jobs, 4, scratch);
    ASSERT_EQ(schedule.shares() % 4, 0U);
    std::vector<std::size_t> covered(lanes.size());
    for (std::size_t share = 0; share < schedule.shares(); ++share) {
      double pages = 0;
      for (auto i = schedule.share_starts[share]; i < schedule.share_starts[share + 1]; ++i) {
        const detail::Segment& segment = schedule.segments[i];
        EXPECT_EQ(std::exchange(covered[segment.job], segment.end), segment.begin);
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

TEST(Threads, ForksThatSharePagesWorkAtOnce) {
  const LayerOptions layer{.kv_heads = 1, .head_dim = 32, .format = Format::kInt4, .recent = 8};
  const Cache cache({.layers = {layer}, .threads = 1});
  Sequence parent = cache.sequence();
  Step(0, 200, layer).attend(parent);
  const auto go_on = [&] {
    Sequence fork = parent.fork();
    for (int i = 0; i < 20; ++i) Step(i, 7, layer).attend(fork);
    fork.evict(0.5);
    return contents(cache, fork);
  };
  const std::vector<float> alone = go_on();
  std::vector<std::thread> threads;
  for (int i = 0; i < 4; ++i) threads.emplace_back([&] { EXPECT_EQ(go_on(), alone); });
  for (std::thread& thread : threads) thread.join();
}

}  // namespace
}  // namespace tightkv::test
