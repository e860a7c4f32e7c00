// What the library asks of the file system. Failures throw std::filesystem::filesystem_error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tightkv::detail::system {

using Path = std::filesystem::path;
using FileTime = std::filesystem::file_time_type;

// posix/, windows/ and portable/ each define these.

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

  void copy_to_named_file();

  Path path_;
  Path unfinished_;
  std::unique_ptr<Handle> file_;
};

/// A private file in a folder, which lasts no longer than this object, and has no name where the
/// system allows that. Any number of threads may use it.
class NamelessFile {
 public:
  explicit NamelessFile(const Path& folder);
  ~NamelessFile();

  /// Returns false if the file ends before `bytes` is full.
  [[nodiscard]] bool read(std::uint64_t offset, std::span<std::byte> bytes) const;
  void write(std::uint64_t offset, std::span<const std::byte> bytes) const;

  /// Drops what lies beyond `size`, if it can.
  void cut_to(std::uint64_t size) const noexcept;

 private:
  struct Handle;

  Path folder_;
  std::unique_ptr<Handle> file_;
};

/// Removes the file of an unfinished Replacement, unless its writer is still at work.
void remove_if_abandoned(const Path& path);

/// Waits until no other lock on a directory is held, in any process. A process that dies lets go.
class DirectoryLock {
 public:
  explicit DirectoryLock(const Path& directory);
  ~DirectoryLock();

  /// False if the directory is missing, or the system has no locks for it.
  [[nodiscard]] bool held() const { return directory_ != nullptr; }

 private:
  struct Handle;

  std::unique_ptr<Handle> directory_;
};

struct FileStatus {
  std::string name;
  std::uint64_t size;
  FileTime modified;
};

/// The names in a directory; none if it does not exist.
std::vector<std::string> list_names(const Path& directory);

/// None unless it is a regular file.
std::optional<FileStatus> status_of(const Path& path);

/// Its parent exists. It may too.
void make_private_directory(const Path& path);

/// Whether it exists, and is another user's or lets others change it. False if the system cannot
/// tell.
bool others_can_write(const Path& path);

#ifdef _WIN32
inline constexpr std::string_view kHowToKeepOthersOut = "or one that does not exist yet";
#else
inline constexpr std::string_view kHowToKeepOthersOut = "or run `chmod 700` on it";
#endif

/// Tells a file's contents from all that it had before and will have later. Times are in
/// nanoseconds since 1970, and `changed` is one that no program can set.
struct FileVersion {
  std::uint64_t device;
  std::uint64_t number;
  std::uint64_t size;
  std::int64_t modified;
  std::int64_t changed;

  bool operator==(const FileVersion&) const = default;
};

/// Links are followed. None unless it is a regular file, on a system that keeps all of that.
std::optional<FileVersion> version_of(const Path& path);

/// The regular files that this process has open, that start with `magic` and still have their
/// names. None if the system cannot tell.
std::vector<Path> open_files(std::string_view magic);

// windows/ defines these, and standard/ does for all others.

/// For any name that may not be ASCII. It is the inverse of Path::string(), which on Windows is
/// UTF-8, though Path's constructor there takes the locale's encoding. May throw
/// std::invalid_argument.
Path path_of(std::string_view name);

/// The absolute one. MinGW's std::filesystem::absolute would take a server's name for a folder's.
Path whole_path(const Path& path);

/// The file that saving to `path` should replace: links are followed, and devices refused.
Path file_to_replace(const Path& path);

/// Links are followed.
bool is_present(const Path& path);

/// Of a file or a directory.
FileTime last_modified(const Path& path);

/// Does nothing if the file is gone.
void set_modified(const Path& path, FileTime time);

/// Of a file or an empty directory. Does nothing if it is gone.
void remove_file(const Path& path);

/// The bytes that this user may still write there.
std::uint64_t free_space(const Path& directory);

/// What a C library that takes UTF-8, such as SQLite, can open it by, however long it is.
std::string name_to_open(const Path& path);

// The rest is the same on every system.

/// `code` is a value of errno.
[[noreturn]] void fail(const char* action, const Path& path, int code);

/// How the name of an unfinished Replacement starts. Only a crash leaves one behind.
inline constexpr std::string_view kUnfinishedPrefix = ".tightkv-unfinished-";

Path unfinished_beside(const Path& path);

/// Makes the directory and any missing parents, private to their owner.
void make_directories(const Path& path);

/// The regular files of a directory.
std::vector<FileStatus> list_files(const Path& directory);

/// For systems that cannot tell whether a writer is at work: whether none has been for an hour.
bool long_untouched(const Path& path);

}  // namespace tightkv::detail::system
