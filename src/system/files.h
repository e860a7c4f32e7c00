// What the library asks of the file system. Failures throw std::filesystem::filesystem_error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tightkv::detail::system {

using Path = std::filesystem::path;
using FileTime = std::filesystem::file_time_type;

// posix.cpp and portable.cpp each define these three.

/// A file that any number of threads may read. A pipe or a device counts as empty, and never
/// blocks.
class InputFile {
 public:
  explicit InputFile(const Path& path);
  ~InputFile();

  [[nodiscard]] std::uint64_t size() const { return size_; }

  /// Returns false if the file ends before `bytes` is full.
  [[nodiscard]] bool read(std::uint64_t offset, std::span<std::byte> bytes) const;

 private:
  struct Handle;

  Path path_;
  std::unique_ptr<Handle> file_;
  std::uint64_t size_ = 0;
};

/// A new file, private to its owner, that takes the place of `path` in one step or not at all.
class Replacement {
 public:
  explicit Replacement(Path path);
  ~Replacement();

  void write(std::span<const std::byte> bytes);

  /// If `durable`, the file and its name have reached the disk by the time this returns.
  void commit(bool durable);

 private:
  struct Handle;

  Path path_;
  Path unfinished_;
  std::unique_ptr<Handle> file_;
};

/// Its parent exists. It may too.
void make_private_directory(const Path& path);

// The rest is the same on every system.

/// `code` is a value of errno.
[[noreturn]] void fail(const char* action, const Path& path, int code);

/// How the name of an unfinished Replacement starts. Only a crash leaves one behind.
inline constexpr std::string_view kUnfinishedPrefix = ".tightkv-unfinished-";

Path unfinished_beside(const Path& path);

/// The file that saving to `path` should replace: links are followed, and devices refused.
Path file_to_replace(const Path& path);

/// Makes the directory and any missing parents, private to their owner.
void make_directories(const Path& path);

struct FileStatus {
  std::string name;
  std::uint64_t size;
  FileTime modified;
};

/// The regular files of a directory; none if it does not exist.
std::vector<FileStatus> list_files(const Path& directory);

/// Does nothing if the file is gone.
void set_modified(const Path& path, FileTime time);

}  // namespace tightkv::detail::system
