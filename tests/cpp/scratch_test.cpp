#include "common/scratch.h"

#include <gtest/gtest.h>

#include "common/sanitizer.h"

#ifdef TIGHTKV_ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>

namespace tightkv::test {
namespace {

TEST(Scratch, TheAddressSanitizerAllowsOnlyLiveArrays) {
  detail::Scratch outer;
  auto* kept = outer.take<float>(16);
  for (const std::size_t count : {3, 16, 1 << 20}) {
    float* array = nullptr;
    {
      detail::Scratch inner;
      array = inner.take<float>(count);
      inner.take<float>(16);
      EXPECT_EQ(__asan_region_is_poisoned(array, sizeof(float) * (count + 1)), array + count);
    }
    EXPECT_EQ(__asan_address_is_poisoned(array), 1);
    EXPECT_EQ(__asan_region_is_poisoned(kept, sizeof(float) * 16), nullptr);
  }
}

}  // namespace
}  // namespace tightkv::test
#endif
