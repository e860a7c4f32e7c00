// What only the C++ library offers of editing. The stress test covers it against a model.
#include <gtest/gtest.h>

#include "cache/moved_keys.h"
#include "engines/refusal.h"
#include "reference.h"

namespace tightkv::test {
namespace {

const Rope kPartialRope{{1, 0.3, 0.05, 0.001}};
const LayerOptions kWithoutRope{
    .kv_heads = 2, .head_dim = 32, .format = Format::kInt4, .recent = 0};

TEST(MovedKeys, ACacheLearnsItsRopeOnce) {
  const Cache cache({.layers = {kWithoutRope}});
  Sequence sequence = cache.sequence();
  Step(0, 100, kWithoutRope).attend(sequence);
  EXPECT_TRUE(refuses([&] { detail::turn_keys(sequence, 0, 0, 10, 1); }, "layer 0 has no rope"));
  EXPECT_TRUE(
      refuses([&] { detail::adopt_rope(cache, 0, {std::vector(17, 1.0)}); }, "17 frequencies"));
  detail::adopt_rope(cache, 0, kPartialRope);
  detail::adopt_rope(cache, 0, kPartialRope);
  EXPECT_TRUE(refuses(
      [&] {
        detail::adopt_rope(cache, 0, {kPartialRope.inv_freq, true});
      },
      "another rope"));
  sequence.remove(10, 20, true);
  EXPECT_EQ(sequence.length(), 90);
}

TEST(MovedKeys, TurningThereAndBackRestoresEveryBit) {
  const Cache cache({.layers = {kWithoutRope}});
  detail::adopt_rope(cache, 0, kPartialRope);
  Sequence sequence = cache.sequence();
  Step(0, 300, kWithoutRope).attend(sequence);
  const std::vector<float> before = contents(cache, sequence);
  const std::size_t bytes = cache.stats().bytes;

  Tokens expected = sequence.read(0, 1);
  for (std::size_t i = 30; i < 290; ++i)
    turn_row(kPartialRope, 1'000'000'000, &expected.keys[i * 32]);
  detail::turn_keys(sequence, 0, 30, 290, 1'000'000'000);
  EXPECT_LT(relative_error(sequence.read(0, 1).keys, expected.keys), 1e-6);
  EXPECT_EQ(cache.stats().bytes, bytes);

  // The first pages could go so far, but the later ones cannot.
  EXPECT_TRUE(
      refuses([&] { detail::turn_keys(sequence, 0, 0, 300, 2'000'000'000); }, "passes the limit"));
  EXPECT_TRUE(refuses([&] { detail::turn_keys(sequence, 0, 0, 301, 1); }, "stop 301"));
  detail::turn_keys(sequence, 0, 30, 290, -1'000'000'000);
  EXPECT_EQ(contents(cache, sequence), before);
}

TEST(ThreadsForACall, ReplaceTheCachesCountAndThenGo) {
  std::size_t workers = 0;
  const auto run = [](void* most, std::size_t count, ParallelFor::Task task, void* argument) {
    *static_cast<std::size_t*>(most) = std::max(*static_cast<std::size_t*>(most), count);
    for (std::size_t i = 0; i < count; ++i) task(argument, i);
  };
  Sequence sequence =
      Cache({.layers = {kWithoutRope}, .threads = 2, .parallel_for = {run, &workers}}).sequence();
  const auto workers_with = [&](std::optional<int> threads) {
    workers = 0;
    Step(0, 500, kWithoutRope).attend(sequence, 0, {.threads = threads});
    return workers;
  };
  EXPECT_EQ(workers_with(5), 5);
  EXPECT_EQ(workers_with(1), 0);
  EXPECT_TRUE(refuses([&] { workers_with(0); }, "threads is 0"));
  EXPECT_EQ(workers_with(std::nullopt), 2);
}

}  // namespace
}  // namespace tightkv::test
