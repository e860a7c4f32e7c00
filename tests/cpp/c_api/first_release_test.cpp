// Programs that were compiled against the first release pass its structs, which were shorter.
#include <gtest/gtest.h>

#include <cstring>

#include "c_api/arguments.h"

namespace tightkv::test {
namespace {

template <class Struct>
void expect_accepted(std::size_t size_then) {
  Struct given;
  std::memset(&given, 0xff, sizeof(given));
  given.size = size_then;
  const Struct taken = detail::sized("options", &given);
  const auto* bytes = reinterpret_cast<const unsigned char*>(&taken);
  EXPECT_EQ(std::count(bytes + size_then, bytes + sizeof(Struct), 0), sizeof(Struct) - size_then);
  given.size = size_then - sizeof(void*);
  EXPECT_THROW(detail::sized("options", &given), std::invalid_argument);
}

TEST(FirstRelease, ItsStructsAreAcceptedAndLaterFieldsAreZero) {
  if (sizeof(void*) != 8) GTEST_SKIP() << "the sizes are those of 64-bit systems";
  expect_accepted<tkv_layer_options>(72);
  expect_accepted<tkv_cache_options>(128);
  expect_accepted<tkv_attend_options>(48);
  expect_accepted<tkv_stats>(32);
  expect_accepted<tkv_prefix_store_options>(48);
  expect_accepted<tkv_prefix_stats>(40);
  expect_accepted<tkv_threads>(32);
  expect_accepted<tkv_paged_attention_options>(80);
}

}  // namespace
}  // namespace tightkv::test
