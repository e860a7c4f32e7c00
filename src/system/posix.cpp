// Every call to the operating system, for Linux, macOS and their kin.
#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <utility>

#include "common/arithmetic.h"
#include "common/errors.h"
#include "system/files.h"
#include "system/process.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace tightkv::detail::system {
namespace {

std::atomic<bool> in_forked_child{false};

[[maybe_unused]] const int fork_handler =
    pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; });

std::size_t distance_to_multiple(const void* memory, std::size_t alignment) {
  const auto address = reinterpret_cast<std::uintptr_t>(memory);
  return round_up(address, alignment) - address;
}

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
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  bool open(const Path& path, int flags) {
    number_ =
        uninterrupted([&] { return ::open(path.c_str(), flags | O_CLOEXEC, S_IRUSR | S_IWUSR); });
    return number_ >= 0;
  }

  [[nodiscard]] bool flush_to_disk() const {
#ifdef F_FULLFSYNC
    if (fcntl(number_, F_FULLFSYNC) == 0) return true;
#endif
    return uninterrupted([&] { return fsync(number_); }) == 0;
  }

  [[nodiscard]] int number() const { return number_; }

 private:
  int number_ = -1;
};

}  // namespace

void* map(std::size_t bytes, [[maybe_unused]] bool huge_pages) {
  void* mapped = mmap(nullptr, bytes + kHugePageBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const std::size_t before = distance_to_multiple(mapped, kHugePageBytes);
  std::byte* aligned = static_cast<std::byte*>(mapped) + before;
  if (before != 0) munmap(mapped, before);
  munmap(aligned + bytes, kHugePageBytes - before);
#ifdef MADV_HUGEPAGE
  if (huge_pages) madvise(aligned, bytes, MADV_HUGEPAGE);
#endif
  return aligned;
}

void unmap(void* memory, std::size_t bytes) { munmap(memory, bytes); }

void discard(void* memory, std::size_t bytes) {
  static const auto page_bytes = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t before = distance_to_multiple(memory, page_bytes);
  if (bytes < before + page_bytes) return;
  madvise(static_cast<std::byte*>(memory) + before, (bytes - before) / page_bytes * page_bytes,
          MADV_DONTNEED);
}

bool forked() { return in_forked_child.load(std::memory_order_relaxed); }

bool has_arm_dot_products() {
#if defined(__aarch64__) && defined(__linux__)
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return false;
#endif
}

bool has_arm_matrix_products() {
#if defined(__aarch64__) && defined(__linux__)
  // HWCAP2_I8MM and HWCAP2_BF16, which the headers of systems before 2020 lack.
  constexpr unsigned long kBoth = 1UL << 13 | 1UL << 14;
  return has_arm_dot_products() && (getauxval(AT_HWCAP2) & kBoth) == kBoth;
#else
  return false;
#endif
}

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
  while (!bytes.empty()) {
    const ssize_t count = uninterrupted([&] {
      return pread(file_->number(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    });
    if (count < 0) fail("cannot read", path_, errno);
    if (count == 0) return false;
    bytes = bytes.subspan(count);
    offset += count;
  }
  return true;
}

struct Replacement::Handle : Descriptor {
  bool named = false;  // Whether `unfinished_` exists.
};

Replacement::Replacement(Path path)
    : path_(std::move(path)),
      unfinished_(unfinished_beside(path_)),
      file_(std::make_unique<Handle>()) {
#ifdef O_TMPFILE
  // A file with no name vanishes if the writer is killed. Giving it one later takes /proc.
  if (access("/proc/self/fd", X_OK) == 0 &&
      file_->open(path_.parent_path(), O_TMPFILE | O_WRONLY)) {
    return;
  }
#endif
  file_->named = file_->open(unfinished_, O_CREAT | O_EXCL | O_WRONLY);
  if (!file_->named) fail("cannot create", path_, errno);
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

void Replacement::commit(bool durable) {
  const Path parent = path_.parent_path();
  if (durable && !file_->flush_to_disk()) fail("cannot write", path_, errno);
  if (!file_->named) {
    const std::string nameless = message("/proc/self/fd/", file_->number());
    file_->named =
        linkat(AT_FDCWD, nameless.c_str(), AT_FDCWD, unfinished_.c_str(), AT_SYMLINK_FOLLOW) == 0;
  }
  if (!file_->named || rename(unfinished_.c_str(), path_.c_str()) != 0) {
    fail("cannot replace", path_, errno);
  }
  file_->named = false;
  // A directory that is write-only cannot be flushed, nor can any on some file systems.
  Descriptor directory;
  if (durable && directory.open(parent, O_RDONLY | O_DIRECTORY) && !directory.flush_to_disk() &&
      errno != EINVAL) {
    fail("cannot flush the directory of", path_, errno);
  }
}

void make_private_directory(const Path& path) {
  if (mkdir(path.c_str(), S_IRWXU) != 0 && errno != EEXIST) fail("cannot create", path, errno);
}

}  // namespace tightkv::detail::system
