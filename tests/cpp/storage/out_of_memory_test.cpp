// Memory runs out at each allocation in turn, and stays out. A destructor that allocated, as those
// of nlohmann's containers do, would then end the process.
#include <gtest/gtest.h>

#include <fstream>
#include <functional>
#include <new>

#include "allocation_hooks.h"
#include "reference.h"
#include "storage/temporary_folder.h"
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

std::size_t bytes_of_entries(const std::filesystem::path& directory) {
  std::size_t bytes = 0;
  for (const auto& file : std::filesystem::directory_iterator(directory)) {
    if (file.path().extension() == ".tkv") bytes += file.file_size();
  }
  return bytes;
}

TEST(DirectoryStoreOutOfMemory, NoCallEndsTheProcessOrMisleadsALaterOne) {
  if (!kAllocationsAreHooked) GTEST_SKIP() << "a sanitizer has its own operator new";
#if !defined(TIGHTKV_POSIX) && !defined(_WIN32)
  GTEST_SKIP() << "libstdc++'s directory_iterator ends the process if memory runs out";
#endif
  const LayerOptions layer{.kv_heads = 1, .head_dim = 8, .format = Format::kExact, .sinks = 0};
  const Cache cache({.layers = {layer}, .threads = 1, .identity = "test"});
  Sequence sequence = cache.sequence();
  Step(0, 128, layer).attend(sequence);
  const std::vector<float> expected = contents(cache, sequence);
  const std::vector<std::int64_t> kept(129, 1);
  std::vector<std::int64_t> fresh(129, 1);
  const TemporaryFolder folder;
  PrefixStore unlimited(cache, {.directory = folder.path, .timeout = std::chrono::minutes(1)});
  unlimited.put(kept, sequence);
  PrefixStore store(cache, {.directory = folder.path,
                            .max_bytes = 2 * unlimited.stats().bytes,
                            .timeout = std::chrono::minutes(1),
                            .warn = [](std::string_view) {}});
  store.pin(kept);
  const std::size_t bytes = cache.stats().bytes;
  const std::vector<std::function<void()>> calls{
      [&] { ++fresh[0], store.put(fresh, sequence); }, [&] { static_cast<void>(store.get(kept)); },
      [&] { store.pin(kept); }, [&] { store.unpin(fresh); }, [&] { store.clear(); }};
  int failures = 0;
  for (const auto& call : calls) {
    for (int attempt = 1;; ++attempt, ++failures) {
      exhausted_from = allocations + attempt;
      try {
        call();
      } catch (const std::bad_alloc&) {
      }
      const bool ran_out = allocations >= exhausted_from.exchange(kNever);
      ASSERT_EQ(cache.stats().bytes, bytes);
      ASSERT_EQ(store.stats().bytes, bytes_of_entries(folder.path));
      ASSERT_EQ(contents(cache, store.get(kept)), expected);
      if (!ran_out) break;
    }
  }
  EXPECT_GT(failures, 500);
}

}  // namespace
}  // namespace tightkv::test
