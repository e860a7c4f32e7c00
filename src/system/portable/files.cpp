// The C++ standard library alone cannot flush a file to the disk, or lock one.
#include "system/files.h"

#include <cerrno>
#include <fstream>
#include <mutex>
#include <utility>

namespace tightkv::detail::system {
namespace {

namespace fs = std::filesystem;

/// Streams need not set errno, though every known library's do.
[[noreturn]] void fail_stream(const char* action, const Path& path) {
  fail(action, path, errno != 0 ? errno : EIO);
}

/// A stream that threads share.
struct SharedStream {
  std::mutex mutex;
  std::fstream stream;

  /// Returns false if the file ends before `bytes` is full.
  bool read(std::uint64_t offset, std::span<std::byte> bytes, const Path& shown) {
    const std::lock_guard lock(mutex);
    stream.clear();
    stream.seekg(static_cast<std::streamoff>(offset));
    stream.read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes));
    if (stream.bad()) fail_stream("cannot read", shown);
    return stream.gcount() == std::ssize(bytes);
  }
};

}  // namespace

struct InputFile::Handle : SharedStream {};

InputFile::InputFile(const Path& path) : path_(path), file_(std::make_unique<Handle>()) {
  const fs::file_status status = fs::status(path);
  if (fs::is_directory(status)) fail("cannot open", path, EISDIR);
  if (fs::is_other(status)) return;
  file_->stream.open(path, std::ios::binary | std::ios::in | std::ios::ate);
  if (!file_->stream) fail_stream("cannot open", path);
  size_ = file_->stream.tellg();
}

InputFile::~InputFile() = default;

bool InputFile::read(std::uint64_t offset, std::span<std::byte> bytes) const {
  return file_->read(offset, bytes, path_);
}

struct NamelessFile::Handle : SharedStream {
  Path name;
};

NamelessFile::NamelessFile(const Path& folder)
    : folder_(folder), file_(std::make_unique<Handle>()) {
  file_->name = unfinished_beside(folder / "");
  file_->stream.rdbuf()->pubsetbuf(nullptr, 0);
  file_->stream.open(file_->name,
                     std::ios::binary | std::ios::in | std::ios::out | std::ios::trunc);
  if (!file_->stream) fail_stream("cannot create a file in", folder);
  std::error_code unsupported;
  fs::permissions(file_->name, fs::perms::owner_read | fs::perms::owner_write, unsupported);
  fs::remove(file_->name, unsupported);
}

NamelessFile::~NamelessFile() {
  file_->stream.close();
  std::error_code removed;
  fs::remove(file_->name, removed);
}

bool NamelessFile::read(std::uint64_t offset, std::span<std::byte> bytes) const {
  return file_->read(offset, bytes, folder_);
}

void NamelessFile::write(std::uint64_t offset, std::span<const std::byte> bytes) const {
  const std::lock_guard lock(file_->mutex);
  file_->stream.clear();
  file_->stream.seekp(static_cast<std::streamoff>(offset));
  file_->stream.write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  if (!file_->stream) fail_stream("cannot write", folder_);
}

void NamelessFile::cut_to(std::uint64_t size) const noexcept {
  std::error_code nameless;
  fs::resize_file(file_->name, size, nameless);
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

void remove_if_abandoned(const Path& path) {
  if (long_untouched(path)) fs::remove(path);
}

struct DirectoryLock::Handle {};

DirectoryLock::DirectoryLock(const Path& /*directory*/) {}

DirectoryLock::~DirectoryLock() = default;

std::vector<std::string> list_names(const Path& directory) {
  std::vector<std::string> names;
  if (!fs::exists(directory)) return names;
  for (const fs::directory_entry& entry : fs::directory_iterator(directory)) {
    names.push_back(entry.path().filename().string());
  }
  return names;
}

std::optional<FileStatus> status_of(const Path& path) {
  std::error_code gone;  // Another process may remove a file at any moment.
  if (!fs::is_regular_file(fs::symlink_status(path, gone))) return std::nullopt;
  const std::uint64_t size = fs::file_size(path, gone);
  if (gone) return std::nullopt;
  const FileTime modified = fs::last_write_time(path, gone);
  if (gone) return std::nullopt;
  return FileStatus{path.filename().string(), size, modified};
}

void make_private_directory(const Path& path) {
  std::error_code unsupported;
  if (fs::create_directory(path)) fs::permissions(path, fs::perms::owner_all, unsupported);
}

bool others_can_write(const Path& /*path*/) { return false; }
std::optional<FileVersion> version_of(const Path& /*path*/) { return std::nullopt; }
std::vector<Path> open_files(std::string_view /*magic*/) { return {}; }

}  // namespace tightkv::detail::system
