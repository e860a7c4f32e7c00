#include <gtest/gtest.h>

#include "allocation_hooks.h"
#include "reference.h"

namespace tightkv::test {
namespace {

TEST(Allocation, DecodeStepsThatSealNoPageAllocateNothing) {
  if (!kAllocationsAreHooked) GTEST_SKIP() << "a sanitizer has its own operator new";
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
      const bool sealed = (sequence.length() - 4) % 64 <= layer.kv_heads;  // A head at a time.
      if (!sealed) {
        ASSERT_EQ(allocations, before) << policy << " at " << sequence.length();
      }
    }
  }
}

TEST(Allocation, StepsThatReadAWorkingSetAllocateNothing) {
  if (!kAllocationsAreHooked) GTEST_SKIP() << "a sanitizer has its own operator new";
  const LayerOptions layer{.kv_heads = 2, .head_dim = 32, .format = Format::kInt4};
  const Policy none{.name = "keydiff"};
  const Cache cache({.layers = {layer}, .policy = none, .threads = 1, .working_set = 0.1});
  Sequence sequence = cache.sequence();
  const Step history(0, 4480, layer);
  sequence.append(0, history.k.in(), history.v.in());
  Step(1, 16, layer).attend(sequence);
  Step step(2, 1, layer);
  step.attend(sequence);
  const std::int64_t before = allocations;
  for (int token = 0; token < 40; ++token) step.attend(sequence);
  EXPECT_EQ(allocations, before);
}

}  // namespace
}  // namespace tightkv::test
