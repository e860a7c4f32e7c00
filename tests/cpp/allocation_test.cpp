#include <gtest/gtest.h>

#include <new>

#include "allocation_hooks.h"
#include "reference.h"

namespace tightkv::test {
namespace {

TEST(Allocation, DecodeStepsThatSealNoPageAllocateNothing) {
  const LayerOptions layer{
      .kv_heads = 2, .head_dim = 32, .format = Format::kInt4, .rope = Rope{{1}}};
  for (const char* policy : {"keydiff", "echo", "snapkv"}) {
    const Cache cache({.layers = {layer}, .policy = Policy{.name = policy}, .threads = 1});
    Sequence sequence = cache.sequence();
    Step(0, 260, layer).attend(sequence);
    Step step(1, 1, layer);
    step.attend(sequence);
    while (sequence.length() < 460) {
      const std::int64_t before = allocations;
      step.attend(sequence);
      const bool sealed = sequence.length() % 64 == 4;
      if (!sealed) {
        ASSERT_EQ(allocations, before) << policy << " at " << sequence.length();
      }
    }
  }
}

/// The call seals, slides a window and evicts under a budget, on pages shared with a fork.
TEST(Allocation, ACallThatRunsOutOfMemoryAnywhereChangesNothing) {
  const LayerOptions full{.kv_heads = 2, .head_dim = 32, .format = Format::kInt4, .recent = 8};
  LayerOptions sliding = full;
  sliding.window = 30;
  const Cache cache(
      {.layers = {sliding, full}, .policy = Policy{.name = "h2o"}, .budget = 100, .threads = 2});
  Sequence sequence = cache.sequence();
  for (int layer = 0; layer < 2; ++layer) Step(layer, 150, full).attend(sequence, layer);
  const Sequence fork = sequence.fork();
  Step step(2, 70, full);
  int failures = 0;
  for (int layer = 0; layer < 2; ++layer) {
    const std::vector<float> before = contents(cache, sequence);
    const std::size_t bytes = cache.stats().bytes;
    for (int nth = 1; sequence.length(layer) == 150; ++nth) {
      failing_allocation = allocations + nth;
      try {
        step.attend(sequence, layer);
        failing_allocation = -1;
      } catch (const std::bad_alloc&) {
        ++failures;
        ASSERT_EQ(cache.stats().bytes, bytes);
        ASSERT_EQ(contents(cache, sequence), before);
      }
    }
  }
  EXPECT_GT(failures, 20);
  EXPECT_EQ(sequence.read(1, 0).positions.size(), 100U);
}

}  // namespace
}  // namespace tightkv::test
