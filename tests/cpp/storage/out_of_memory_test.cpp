// Memory runs out at each allocation in turn, and stays out. A destructor that allocated, as those
// of nlohmann's containers do, would then end the process.
#include <gtest/gtest.h>

#include <fstream>
#include <new>

#include "allocation_hooks.h"
#include "storage/version_1.h"

namespace tightkv::test {
namespace {

/// Calls `work` until it goes through, and returns how often it did not.
template <class Work>
int count_exhaustions(const Cache& cache, const Work& work) {
  work();  // Fills statics, and the thread's scratch memory.
  const std::size_t bytes = cache.stats().bytes;
  const std::int64_t live = live_allocations;
  for (int failures = 0;; ++failures) {
    bool failed = false;
    exhausted_from = allocations + failures + 1;
    try {
      work();
    } catch (const std::bad_alloc&) {
      failed = true;
    }
    exhausted_from = kNever;
    EXPECT_EQ(cache.stats().bytes, bytes);
    EXPECT_EQ(live_allocations, live);
    if (!failed) return failures;
  }
}

class SnapshotOutOfMemory : public testing::Test {
 protected:
  void SetUp() override {
    if (!kAllocationsAreHooked) GTEST_SKIP() << "a sanitizer has its own operator new";
  }

  static std::vector<std::byte> bytes_of(const std::filesystem::path& path) {
    std::vector<std::byte> bytes(std::filesystem::file_size(path));
    std::ifstream(path, std::ios::binary)
        .read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes));
    return bytes;
  }

  const Cache cache = kVersion1[1].cache();
  const std::vector<std::byte> version_1 = bytes_of(kVersion1[1].file());
  const Sequence sequence = cache.from_bytes(version_1);
  const std::vector<std::byte> version_2 = sequence.to_bytes();
};

TEST_F(SnapshotOutOfMemory, WhileWriting) {
  EXPECT_GT(count_exhaustions(cache, [&] { static_cast<void>(sequence.to_bytes()); }), 100);
}

TEST_F(SnapshotOutOfMemory, WhileReadingEachVersion) {
  for (const auto* file : {&version_1, &version_2}) {
    EXPECT_GT(count_exhaustions(cache, [&] { static_cast<void>(cache.from_bytes(*file)); }), 100);
  }
}

TEST_F(SnapshotOutOfMemory, WhileComparingSettings) {
  const Cache other = kVersion1[2].cache();
  const auto refuse = [&] {
    try {
      static_cast<void>(other.from_bytes(version_2));
    } catch (const SnapshotError&) {
    }
  };
  EXPECT_GT(count_exhaustions(other, refuse), 100);
}

}  // namespace
}  // namespace tightkv::test
