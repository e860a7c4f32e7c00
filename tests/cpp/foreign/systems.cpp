// The system layer on Linux, with calls that fail or do nothing as they would elsewhere.
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/sysctl.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <map>

#include "storage/temporary_folder.h"
#include "system/files.h"
#include "system/process.h"

namespace {
int refused_links = 0;
std::map<std::string, int> darwin_features;
}  // namespace

// The linker sends the library's calls here.
// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" int __wrap_linkat(int, const char*, int, const char*, int) {
  ++refused_links;
  errno = EACCES;
  return -1;
}

extern "C" int __wrap_madvise(void*, std::size_t, int) { return 0; }
// NOLINTEND(bugprone-reserved-identifier)

extern "C" int sysctlbyname(const char* name, void* value, std::size_t* /*size*/,
                            void* /*new_value*/, std::size_t /*new_size*/) {
  const auto found = darwin_features.find(name);
  if (found == darwin_features.end()) return -1;
  *static_cast<int*>(value) = found->second;
  return 0;
}

namespace tightkv::test {
namespace {

namespace system = detail::system;

TEST(Android, FilesAreWrittenThoughLinksAreForbidden) {
  const TemporaryFolder folder;
  for (const int fill : {1, 2}) {
    std::vector<std::byte> bytes(2'500'000, static_cast<std::byte>(fill));
    bytes.back() = {};
    system::Replacement file(folder.path / "a");
    file.write(bytes);
    file.commit(/*durable=*/true);

    const system::InputFile written(folder.path / "a");
    std::vector<std::byte> found(written.size());
    EXPECT_TRUE(written.read(0, found));
    EXPECT_TRUE(found == bytes);
    EXPECT_EQ(system::list_names(folder.path), std::vector<std::string>{"a"});
  }
  EXPECT_LE(refused_links, 1);
}

TEST(Android, ALiveWritersNamedFileIsNotTakenForAbandoned) {
  const TemporaryFolder folder;
  system::Replacement(folder.path / "a").commit(/*durable=*/false);
  system::Replacement file(folder.path / "a");
  const std::vector<std::string> names = system::list_names(folder.path);
  ASSERT_EQ(names.size(), 2);
  for (const std::string& name : names) system::remove_if_abandoned(folder.path / name);
  EXPECT_NO_THROW(file.commit(/*durable=*/false));
}

TEST(Darwin, DiscardedPagesLeaveMemoryThoughAdviceIsIgnored) {
  constexpr std::size_t kBytes = system::kHugePageBytes;
  auto* memory = static_cast<unsigned char*>(system::map(kBytes, false));
  std::memset(memory, 1, kBytes);
  system::discard(memory + 1, kBytes - 2);
  std::vector<unsigned char> resident(kBytes / sysconf(_SC_PAGESIZE));
  ASSERT_EQ(mincore(memory, kBytes, resident.data()), 0);
  EXPECT_EQ(std::count(resident.begin(), resident.end(), 1), 2);
  EXPECT_EQ(memory[0] + memory[kBytes - 1], 2);
  memory[kBytes / 2] = 1;
  system::unmap(memory, kBytes);
}

TEST(Darwin, TheCpusFeaturesComeFromSysctl) {
  const auto found = [] {
    return std::pair(system::has_arm_dot_products(), system::has_arm_matrix_products());
  };
  EXPECT_EQ(found(), std::pair(false, false));
  darwin_features = {{"hw.optional.arm.FEAT_DotProd", 1},
                     {"hw.optional.arm.FEAT_I8MM", 0},
                     {"hw.optional.arm.FEAT_BF16", 1}};
  EXPECT_EQ(found(), std::pair(true, false));
  darwin_features["hw.optional.arm.FEAT_I8MM"] = 1;
  EXPECT_EQ(found(), std::pair(true, true));
}

}  // namespace
}  // namespace tightkv::test
