// For Linux, Android, Apple's systems and their kin.
#include "system/files.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <utility>

#include "common/errors.h"

namespace tightkv::detail::system {
namespace {

/// Android lets an app make a file with no name, but not give it one.
std::atomic<bool> cannot_name_files{false};

#ifdef __APPLE__
constexpr auto kModified = &stat::st_mtimespec;
constexpr auto kChanged = &stat::st_ctimespec;
#else
constexpr auto kModified = &stat::st_mtim;
constexpr auto kChanged = &stat::st_ctim;
#endif

/// Repeats a call that a signal has interrupted.
template <class Call>
auto uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

class Descriptor {
 public:
  Descriptor() = default;
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() { close(); }

  bool open(const Path& path, int flags) {
    close();
    number_ =
        uninterrupted([&] { return ::open(path.c_str(), flags | O_CLOEXEC, S_IRUSR | S_IWUSR); });
    return number_ >= 0;
  }

  [[nodiscard]] bool lock(int operation) const {
    return uninterrupted([&] { return flock(number_, operation); }) == 0;
  }

  [[nodiscard]] bool flush_to_disk() const {
#ifdef F_FULLFSYNC
    if (fcntl(number_, F_FULLFSYNC) == 0) return true;
#endif
    return uninterrupted([&] { return fsync(number_); }) == 0;
  }

  /// Returns false if the file ends before `bytes` is full.
  [[nodiscard]] bool read(std::uint64_t offset, std::span<std::byte> bytes,
                          const Path& shown) const {
    while (!bytes.empty()) {
      const ssize_t count = uninterrupted(
          [&] { return pread(number_, bytes.data(), bytes.size(), static_cast<off_t>(offset)); });
      if (count < 0) fail("cannot read", shown, errno);
      if (count == 0) return false;
      bytes = bytes.subspan(count);
      offset += count;
    }
    return true;
  }

  [[nodiscard]] int number() const { return number_; }

 private:
  void close() {
    if (number_ >= 0) ::close(std::exchange(number_, -1));
  }

  int number_ = -1;
};

}  // namespace

struct InputFile::Handle : Descriptor {};

InputFile::InputFile(const Path& path) : path_(path), file_(std::make_unique<Handle>()) {
  struct stat status {};
  if (!file_->open(path, O_RDONLY | O_NONBLOCK) || fstat(file_->number(), &status) != 0) {
    fail("cannot open", path, errno);
  }
  if (S_ISDIR(status.st_mode)) fail("cannot open", path, EISDIR);
  if (S_ISREG(status.st_mode)) size_ = status.st_size;
}

InputFile::~InputFile() = default;

bool InputFile::read(std::uint64_t offset, std::span<std::byte> bytes) const {
  return file_->read(offset, bytes, path_);
}

struct NamelessFile::Handle : Descriptor {};

NamelessFile::NamelessFile(const Path& folder)
    : folder_(folder), file_(std::make_unique<Handle>()) {
#ifdef O_TMPFILE
  if (file_->open(folder, O_TMPFILE | O_EXCL | O_RDWR)) return;
#endif
  const Path path = unfinished_beside(folder / "");
  if (!file_->open(path, O_CREAT | O_EXCL | O_RDWR)) fail("cannot create a file in", folder, errno);
  unlink(path.c_str());
}

NamelessFile::~NamelessFile() = default;

bool NamelessFile::read(std::uint64_t offset, std::span<std::byte> bytes) const {
  return file_->read(offset, bytes, folder_);
}

void NamelessFile::write(std::uint64_t offset, std::span<const std::byte> bytes) const {
  // Past `ulimit -f`, the write would end the process with a signal.
  if (rlimit limit{};
      getrlimit(RLIMIT_FSIZE, &limit) == 0 && offset + bytes.size() > limit.rlim_cur)
    fail("cannot write", folder_, EFBIG);
  while (!bytes.empty()) {
    const ssize_t count = uninterrupted([&] {
      return pwrite(file_->number(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    });
    if (count < 0) fail("cannot write", folder_, errno);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void NamelessFile::cut_to(std::uint64_t size) const noexcept {
  uninterrupted([&] { return ftruncate(file_->number(), static_cast<off_t>(size)); });
}

/// The writer holds a lock on its file for as long as that has the name of an unfinished one.
struct Replacement::Handle : Descriptor {
  bool named = false;  // Whether `unfinished_` exists.

  bool create_named(const Path& path) {
    struct stat status {};
    do {  // Until it is locked, it may be taken for abandoned.
      named = open(path, O_CREAT | O_EXCL | O_WRONLY);
    } while (named && lock(LOCK_EX) && fstat(number(), &status) == 0 && status.st_nlink == 0);
    return named;
  }
};

Replacement::Replacement(Path path)
    : path_(std::move(path)),
      unfinished_(unfinished_beside(path_)),
      file_(std::make_unique<Handle>()) {
#ifdef O_TMPFILE
  // A file with no name vanishes if the writer is killed. Giving it one later takes /proc.
  if (!cannot_name_files && access("/proc/self/fd", X_OK) == 0 &&
      file_->open(path_.parent_path(), O_TMPFILE | O_RDWR)) {
    static_cast<void>(file_->lock(LOCK_EX));
    return;
  }
#endif
  if (!file_->create_named(unfinished_)) fail("cannot create", path_, errno);
}

Replacement::~Replacement() {
  if (file_->named) unlink(unfinished_.c_str());
}

void Replacement::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count =
        uninterrupted([&] { return ::write(file_->number(), bytes.data(), bytes.size()); });
    if (count < 0) fail("cannot write", path_, errno);
    bytes = bytes.subspan(count);
  }
}

void Replacement::copy_to_named_file() {
  const std::unique_ptr<Handle> nameless = std::exchange(file_, std::make_unique<Handle>());
  if (!file_->create_named(unfinished_)) fail("cannot create", path_, errno);
  std::vector<std::byte> buffer(std::size_t{1} << 20);
  for (off_t offset = 0;;) {
    const ssize_t count = uninterrupted(
        [&] { return pread(nameless->number(), buffer.data(), buffer.size(), offset); });
    if (count < 0) fail("cannot write", path_, errno);
    if (count == 0) return;
    write(std::span(buffer).first(count));
    offset += count;
  }
}

void Replacement::commit(bool durable) {
  const Path parent = path_.parent_path();
  const auto flush = [&] {
    if (durable && !file_->flush_to_disk()) fail("cannot write", path_, errno);
  };
  flush();
  if (!file_->named) {
    const std::string nameless = message("/proc/self/fd/", file_->number());
    file_->named =
        linkat(AT_FDCWD, nameless.c_str(), AT_FDCWD, unfinished_.c_str(), AT_SYMLINK_FOLLOW) == 0;
  }
  if (!file_->named) {
    copy_to_named_file();
    flush();
    cannot_name_files = true;
  }
  if (rename(unfinished_.c_str(), path_.c_str()) != 0) fail("cannot replace", path_, errno);
  file_->named = false;
  // A directory that is write-only cannot be flushed, nor can any on some file systems.
  Descriptor directory;
  if (durable && directory.open(parent, O_RDONLY | O_DIRECTORY) && !directory.flush_to_disk() &&
      errno != EINVAL) {
    fail("cannot flush the directory of", path_, errno);
  }
}

void remove_if_abandoned(const Path& path) {
  Descriptor file;
  if (!file.open(path, O_RDONLY | O_NONBLOCK)) return;
  if (file.lock(LOCK_SH | LOCK_NB) || (errno != EWOULDBLOCK && long_untouched(path))) {
    unlink(path.c_str());
  }
}

struct DirectoryLock::Handle : Descriptor {};

DirectoryLock::DirectoryLock(const Path& directory) : directory_(std::make_unique<Handle>()) {
  if (!directory_->open(directory, O_RDONLY | O_DIRECTORY) || !directory_->lock(LOCK_EX)) {
    directory_.reset();
  }
}

/// Closing is not enough, since a child of fork() may have the descriptor too.
DirectoryLock::~DirectoryLock() {
  if (held()) static_cast<void>(directory_->lock(LOCK_UN));
}

/// libstdc++'s directory_iterator ends the process if memory runs out.
std::vector<std::string> list_names(const Path& directory) {
  std::vector<std::string> names;
  const std::unique_ptr<DIR, int (*)(DIR*)> stream(opendir(directory.c_str()), closedir);
  if (!stream && errno == ENOENT) return names;
  if (!stream) fail("cannot list", directory, errno);
  while (true) {
    errno = 0;
    const dirent* entry = readdir(stream.get());
    if (entry == nullptr && errno != 0) fail("cannot list", directory, errno);
    if (entry == nullptr) return names;
    const std::string_view name = entry->d_name;
    if (name != "." && name != "..") names.emplace_back(name);
  }
}

std::optional<FileStatus> status_of(const Path& path) {
  struct stat status {};
  if (lstat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  const timespec& time = status.*kModified;
  const FileTime modified = std::chrono::file_clock::from_sys(
                                std::chrono::sys_seconds(std::chrono::seconds(time.tv_sec))) +
                            std::chrono::nanoseconds(time.tv_nsec);
  return FileStatus{path.filename().string(), static_cast<std::uint64_t>(status.st_size), modified};
}

void make_private_directory(const Path& path) {
  if (mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) fail("cannot create", path, errno);
}

bool others_can_write(const Path& path) {
  struct stat status {};
  return stat(path.c_str(), &status) == 0 && ((status.st_mode & (S_IWGRP | S_IWOTH)) != 0 ||
                                              (status.st_uid != geteuid() && status.st_uid != 0));
}

std::optional<FileVersion> version_of(const Path& path) {
  struct stat status {};
  if (stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  const auto nanoseconds = [](const timespec& time) {
    return std::int64_t{time.tv_sec} * 1'000'000'000 + time.tv_nsec;
  };
  return FileVersion{static_cast<std::uint64_t>(status.st_dev), status.st_ino,
                     static_cast<std::uint64_t>(status.st_size), nanoseconds(status.*kModified),
                     nanoseconds(status.*kChanged)};
}

/// They are read through the program's own descriptors. Closing another would drop its locks.
std::vector<Path> open_files(std::string_view magic) {
  const Path descriptors = "/proc/self/fd";
  constexpr std::size_t kBlock = 4096;  // As a file that is open for direct reads needs.
  alignas(kBlock) std::array<char, kBlock> start{};
  std::vector<Path> files;
  for (const std::string& number : list_names(descriptors)) {
    std::error_code closed;
    Path path = std::filesystem::read_symlink(descriptors / number, closed);
    const std::optional<FileVersion> version = version_of(descriptors / number);
    if (!version || version->size < magic.size() || version != version_of(path)) continue;
    if (pread(std::stoi(number), start.data(), start.size(), 0) >= std::ssize(magic) &&
        std::string_view(start.data(), magic.size()) == magic)
      files.push_back(std::move(path));
  }
  return files;
}

}  // namespace tightkv::detail::system
