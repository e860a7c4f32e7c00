#include "common/system_files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <random>
#include <utility>

#include "common/errors.h"

namespace tightkv::detail::system {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail(const char* action, const Path& path, int code = errno) {
  throw fs::filesystem_error(action, path, {code, std::generic_category()});
}

/// Repeats a call that a signal has interrupted.
template <class Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

int open_file(const Path& path, int flags) {
  return uninterrupted([&] { return open(path.c_str(), flags | O_CLOEXEC, S_IRUSR | S_IWUSR); });
}

bool flush_to_disk(const Descriptor& file) {
#ifdef F_FULLFSYNC
  if (fcntl(file.number(), F_FULLFSYNC) == 0) return true;
#endif
  return uninterrupted([&] { return fsync(file.number()); }) == 0;
}

Path unfinished_beside(const Path& path) {
  std::random_device random;
  return path.parent_path() / message(kUnfinishedPrefix, std::hex, random(), random());
}

FileTime modified_of(const struct stat& status) {
#ifdef __APPLE__
  const timespec& time = status.st_mtimespec;
#else
  const timespec& time = status.st_mtim;
#endif
  return FileTime(std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec));
}

}  // namespace

Descriptor::~Descriptor() {
  if (number_ >= 0) close(number_);
}

InputFile::InputFile(const Path& path)
    : path_(path), file_(open_file(path, O_RDONLY | O_NONBLOCK)) {
  struct stat status {};
  if (file_.number() < 0 || fstat(file_.number(), &status) != 0) fail("cannot open", path);
  if (S_ISDIR(status.st_mode)) fail("cannot open", path, EISDIR);
  if (S_ISREG(status.st_mode)) size_ = status.st_size;
}

bool InputFile::read(std::uint64_t offset, std::span<std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = uninterrupted([&] {
      return pread(file_.number(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    });
    if (count < 0) fail("cannot read", path_);
    if (count == 0) return false;
    bytes = bytes.subspan(count);
    offset += count;
  }
  return true;
}

Replacement::Replacement(Path path)
    : path_(std::move(path)), unfinished_(unfinished_beside(path_)), file_(open_unfinished()) {}

Replacement::~Replacement() {
  if (named_) unlink(unfinished_.c_str());
}

int Replacement::open_unfinished() {
#ifdef O_TMPFILE
  // A file with no name vanishes if the writer is killed. Giving it one later takes /proc.
  if (access("/proc/self/fd", X_OK) == 0) {
    const int nameless = open_file(path_.parent_path(), O_TMPFILE | O_WRONLY);
    if (nameless >= 0) return nameless;
  }
#endif
  const int file = open_file(unfinished_, O_CREAT | O_EXCL | O_WRONLY);
  if (file < 0) fail("cannot create", path_);
  named_ = true;
  return file;
}

void Replacement::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count =
        uninterrupted([&] { return ::write(file_.number(), bytes.data(), bytes.size()); });
    if (count < 0) fail("cannot write", path_);
    bytes = bytes.subspan(count);
  }
}

void Replacement::commit(bool durable) {
  if (durable && !flush_to_disk(file_)) fail("cannot write", path_);
  if (!named_) {
    const std::string nameless = message("/proc/self/fd/", file_.number());
    named_ =
        linkat(AT_FDCWD, nameless.c_str(), AT_FDCWD, unfinished_.c_str(), AT_SYMLINK_FOLLOW) == 0;
  }
  if (!named_ || rename(unfinished_.c_str(), path_.c_str()) != 0) fail("cannot replace", path_);
  named_ = false;
  if (!durable) return;
  // A directory that is write-only cannot be flushed, nor can any on some file systems.
  const Descriptor directory(open_file(path_.parent_path(), O_RDONLY | O_DIRECTORY));
  if (directory.number() >= 0 && !flush_to_disk(directory) && errno != EINVAL) {
    fail("cannot flush the directory of", path_);
  }
}

Path file_to_replace(const Path& path) {
  if (path.empty()) fail("cannot create", path, ENOENT);
  const fs::file_status status = fs::status(path);
  if (fs::is_directory(status)) fail("cannot replace", path, EISDIR);
  if (fs::is_other(status)) fail("cannot replace a device or a pipe", path, EINVAL);
  return fs::weakly_canonical(fs::absolute(path));
}

void make_directories(const Path& path) {
  if (fs::is_directory(path)) return;
  if (path.has_relative_path() && path.has_parent_path()) make_directories(path.parent_path());
  if (mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) fail("cannot create", path);
}

std::vector<FileStatus> list_files(const Path& directory) {
  std::vector<FileStatus> files;
  if (!fs::exists(directory)) return files;
  for (const fs::directory_entry& entry : fs::directory_iterator(directory)) {
    struct stat status {};
    if (lstat(entry.path().c_str(), &status) != 0 || !S_ISREG(status.st_mode)) continue;
    files.push_back({entry.path().filename().string(), static_cast<std::uint64_t>(status.st_size),
                     modified_of(status)});
  }
  return files;
}

void set_modified(const Path& path, FileTime time) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(time);
  const timespec stamp{seconds.time_since_epoch().count(), (time - seconds).count()};
  const std::array<timespec, 2> stamps{stamp, stamp};
  if (utimensat(AT_FDCWD, path.c_str(), stamps.data(), AT_SYMLINK_NOFOLLOW) != 0 &&
      errno != ENOENT) {
    fail("cannot touch", path);
  }
}

}  // namespace tightkv::detail::system
