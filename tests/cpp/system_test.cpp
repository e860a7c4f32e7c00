// What every system's folder in src/system must do alike.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "storage/prefix/directory_files.h"
#include "storage/prefix/directory_index.h"
#include "storage/temporary_folder.h"
#include "system/files.h"
#include "system/mapping.h"

namespace tightkv::detail::system_test {
namespace {

namespace system = detail::system;
using namespace std::chrono_literals;
using Names = std::vector<std::string>;

class SystemFiles : public testing::Test {
 protected:
  static void write(const system::Path& path, std::string_view text) {
    write_file(path, std::as_bytes(std::span(text.data(), text.size())), /*durable=*/true);
  }

  static std::string text_in(const system::InputFile& file) {
    std::string text(file.size(), 0);
    EXPECT_TRUE(file.read(0, std::as_writable_bytes(std::span(text))));
    return text;
  }

  const test::TemporaryFolder folder;
  const system::Path path = folder.path / "file";
};

TEST_F(SystemFiles, NamesAreUtf8) {
  const std::string name = "Zoë 山 \U0001F642";
  write(folder.path / system::path_of(name), "text");
  EXPECT_EQ(system::list_names(folder.path), Names{name});
  EXPECT_EQ(system::list_files(folder.path).at(0).name, name);
  EXPECT_TRUE(std::filesystem::exists(folder.path / u8"Zoë 山 \U0001F642"));
}

TEST_F(SystemFiles, APathMayBeLong) {
  const system::Path middle = folder.path / std::string(200, 'a');
  const system::Path deep = middle / std::string(200, 'b');
  system::make_directories(deep);
  write(deep / "file", "text");
  EXPECT_EQ(text_in(system::InputFile(deep / "file")), "text");
  EXPECT_EQ(system::list_names(deep), Names{"file"});
  EXPECT_GT(system::free_space(deep), 0);
  for (const system::Path& each : {deep / "file", deep, middle}) {
    EXPECT_TRUE(system::is_present(each));
    system::remove_file(each);
    EXPECT_FALSE(system::is_present(each));
  }
}

TEST_F(SystemFiles, AFileIsReplacedWholeOrNotAtAll) {
  write(path, "old");
  system::Replacement(path).write(std::as_bytes(std::span("unfinished")));
  EXPECT_EQ(text_in(system::InputFile(path)), "old");
  EXPECT_THROW(system::file_to_replace(folder.path), std::filesystem::filesystem_error);
  write(system::file_to_replace(path), "new");
  EXPECT_EQ(text_in(system::InputFile(path)), "new");
  EXPECT_EQ(system::list_names(folder.path), Names{"file"});
}

TEST_F(SystemFiles, ASweepSparesAFileThatIsBeingWritten) {
  system::Replacement file(path);
  file.write(std::as_bytes(std::span("text").first(4)));
  for (const std::string& name : system::list_names(folder.path))
    system::remove_if_abandoned(folder.path / name);
  file.commit(/*durable=*/false);
  EXPECT_EQ(text_in(system::InputFile(path)), "text");
}

TEST_F(SystemFiles, AFileThatIsBeingReadCanBeRemoved) {
  write(path, "text");
  {
    const system::InputFile reader(path);
    system::remove_file(path);
    EXPECT_EQ(text_in(reader), "text");
  }
  EXPECT_FALSE(read_file(path, 100));
}

TEST_F(SystemFiles, FilesAndDirectoriesKeepTimesFinerThanASecond) {
  write(path, "text");
  const auto time = std::chrono::floor<std::chrono::seconds>(system::FileTime::clock::now()) - 7ms;
  EXPECT_LT(std::chrono::abs(system::last_modified(path) - time), 1min);
  for (const system::Path& each : {path, folder.path}) {
    system::set_modified(each, time);
    EXPECT_EQ(system::last_modified(each), time);
  }
  EXPECT_EQ(system::list_files(folder.path).at(0).modified, time);
}

TEST_F(SystemFiles, ANamelessFileIsReadBackAndLeavesNothing) {
  {
    const system::NamelessFile file(folder.path);
    std::array<char, 4> text{'t', 'e', 'x', 't'};
    file.write(100, std::as_bytes(std::span(text)));
    EXPECT_TRUE(file.read(102, std::as_writable_bytes(std::span(text).first(2))));
    EXPECT_EQ(std::string(text.begin(), text.end()), "xtxt");
    EXPECT_FALSE(file.read(102, std::as_writable_bytes(std::span(text))));
  }
  EXPECT_EQ(system::list_names(folder.path), Names{});
}

TEST_F(SystemFiles, APrivateDirectoryKeepsOthersOut) {
  system::make_directories(path);
  EXPECT_FALSE(system::others_can_write(path));
}

#if defined(TIGHTKV_POSIX) || defined(_WIN32)
TEST_F(SystemFiles, ALockMakesAnotherWait) {
  std::optional<system::DirectoryLock> first(folder.path);
  ASSERT_TRUE(first->held());
  std::atomic<bool> second_is_held = false;
  std::thread other([&] { second_is_held = system::DirectoryLock(folder.path).held(); });
  std::this_thread::sleep_for(50ms);
  EXPECT_FALSE(second_is_held);
  first.reset();
  other.join();
  EXPECT_TRUE(second_is_held);
  EXPECT_FALSE(system::DirectoryLock(folder.path / "missing").held());
}

#ifdef TIGHTKV_SQLITE
TEST_F(SystemFiles, AnIndexStaysCurrentUntilAnotherChangesItsDirectory) {
  const auto held = [&](std::size_t first_bytes) {
    DirectoryIndex index(folder.path);
    if (first_bytes != 0) index.note_size(std::string(kKeyLength, 'a'), first_bytes);
    const std::size_t bytes = index.trim(1000);
    index.save();
    return bytes;
  };
  write(entry_file(folder.path, std::string(kKeyLength, 'a')), "text");
  EXPECT_EQ(held(0), 4);
  EXPECT_EQ(held(100), 100);  // Only the index could say so.
  write(entry_file(folder.path, std::string(kKeyLength, 'b')), "text");
  EXPECT_EQ(held(0), 8);
}
#endif
#endif

TEST(SystemMemory, OnlyTheRangeThatIsGivenBackChanges) {
  const system::Mapping memory(1 << 20, false);
  std::byte* const start = memory.data();
  constexpr std::size_t kFirst = 100;
  constexpr std::size_t kBytes = 300'000;
  std::fill_n(start, memory.size(), std::byte{1});
  system::discard(start + kFirst, kBytes);
  std::fill_n(start + kFirst, kBytes, std::byte{1});
  EXPECT_EQ(std::count(start, start + memory.size(), std::byte{1}), memory.size());
  system::zero(start + kFirst, kBytes);
  EXPECT_EQ(std::count(start + kFirst, start + kFirst + kBytes, std::byte{}), kBytes);
  EXPECT_EQ(std::count(start, start + memory.size(), std::byte{1}), memory.size() - kBytes);
}

}  // namespace
}  // namespace tightkv::detail::system_test
