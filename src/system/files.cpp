#include "system/files.h"

#include <cerrno>
#include <random>

#include "common/errors.h"

namespace tightkv::detail::system {

namespace fs = std::filesystem;

void fail(const char* action, const Path& path, int code) {
  throw fs::filesystem_error(action, path, {code, std::generic_category()});
}

Path unfinished_beside(const Path& path) {
  std::random_device random;
  return path.parent_path() / message(kUnfinishedPrefix, std::hex, random(), random());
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
  make_private_directory(path);
}

std::vector<FileStatus> list_files(const Path& directory) {
  std::vector<FileStatus> files;
  if (!fs::exists(directory)) return files;
  for (const fs::directory_entry& entry : fs::directory_iterator(directory)) {
    std::error_code gone;  // Another process may remove a file at any moment.
    if (entry.is_symlink(gone) || !entry.is_regular_file(gone)) continue;
    const std::uint64_t size = entry.file_size(gone);
    if (gone) continue;
    const FileTime modified = entry.last_write_time(gone);
    if (!gone) files.push_back({entry.path().filename().string(), size, modified});
  }
  return files;
}

void set_modified(const Path& path, FileTime time) {
  std::error_code error;
  if (!fs::is_symlink(path, error)) fs::last_write_time(path, time, error);
  if (error && error != std::errc::no_such_file_or_directory) {
    throw fs::filesystem_error("cannot touch", path, error);
  }
}

}  // namespace tightkv::detail::system
