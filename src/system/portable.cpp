// Stands in for posix.cpp with the C++ standard library alone. That cannot ask for huge pages, give
// back part of a slab, flush a file to the disk, or notice a fork().
#include <cerrno>
#include <fstream>
#include <mutex>
#include <new>
#include <utility>

#include "system/files.h"
#include "system/process.h"

namespace tightkv::detail::system {
namespace {

namespace fs = std::filesystem;

constexpr std::align_val_t kAlignment{4096};

/// Streams need not set errno, though every known library's do.
[[noreturn]] void fail_stream(const char* action, const Path& path) {
  fail(action, path, errno != 0 ? errno : EIO);
}

}  // namespace

void* map(std::size_t bytes, bool /*huge_pages*/) {
  return ::operator new(bytes, kAlignment, std::nothrow);
}

void unmap(void* memory, std::size_t /*bytes*/) { ::operator delete(memory, kAlignment); }

void discard(void* /*memory*/, std::size_t /*bytes*/) {}

bool forked() { return false; }

bool has_arm_dot_products() { return false; }
bool has_arm_matrix_products() { return false; }

struct InputFile::Handle {
  std::mutex mutex;
  std::ifstream stream;
};

InputFile::InputFile(const Path& path) : path_(path), file_(std::make_unique<Handle>()) {
  const fs::file_status status = fs::status(path);
  if (fs::is_directory(status)) fail("cannot open", path, EISDIR);
  if (fs::is_other(status)) return;
  file_->stream.open(path, std::ios::binary | std::ios::ate);
  if (!file_->stream) fail_stream("cannot open", path);
  size_ = file_->stream.tellg();
}

InputFile::~InputFile() = default;

bool InputFile::read(std::uint64_t offset, std::span<std::byte> bytes) const {
  const std::lock_guard lock(file_->mutex);
  std::ifstream& stream = file_->stream;
  stream.clear();
  stream.seekg(static_cast<std::streamoff>(offset));
  stream.read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes));
  if (stream.bad()) fail_stream("cannot read", path_);
  return stream.gcount() == std::ssize(bytes);
}

struct Replacement::Handle : std::ofstream {};

Replacement::Replacement(Path path)
    : path_(std::move(path)),
      unfinished_(unfinished_beside(path_)),
      file_(std::make_unique<Handle>()) {
  file_->rdbuf()->pubsetbuf(nullptr, 0);  // So that opening cannot fail after making the file.
  file_->open(unfinished_, std::ios::binary);
  if (!*file_) fail_stream("cannot create", path_);
  std::error_code unsupported;
  fs::permissions(unfinished_, fs::perms::owner_read | fs::perms::owner_write, unsupported);
}

Replacement::~Replacement() {
  file_->close();
  std::error_code committed;
  fs::remove(unfinished_, committed);
}

void Replacement::write(std::span<const std::byte> bytes) {
  file_->write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  if (!*file_) fail_stream("cannot write", path_);
}

void Replacement::commit(bool /*durable*/) {
  file_->close();
  if (!*file_) fail_stream("cannot write", path_);
  fs::rename(unfinished_, path_);
}

void make_private_directory(const Path& path) {
  std::error_code unsupported;
  if (fs::create_directory(path)) fs::permissions(path, fs::perms::owner_all, unsupported);
}

}  // namespace tightkv::detail::system
