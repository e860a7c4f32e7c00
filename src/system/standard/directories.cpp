#include <cerrno>

#include "system/files.h"

namespace tightkv::detail::system {

Path path_of(std::string_view name) { return name; }

Path whole_path(const Path& path) { return std::filesystem::absolute(path); }

Path file_to_replace(const Path& path) {
  if (path.empty()) fail("cannot create", path, ENOENT);
  const std::filesystem::file_status status = std::filesystem::status(path);
  if (std::filesystem::is_directory(status)) fail("cannot replace", path, EISDIR);
  if (std::filesystem::is_other(status)) fail("cannot replace a device or a pipe", path, EINVAL);
  return std::filesystem::weakly_canonical(std::filesystem::absolute(path));
}

bool is_present(const Path& path) { return std::filesystem::exists(path); }

FileTime last_modified(const Path& path) { return std::filesystem::last_write_time(path); }

void set_modified(const Path& path, FileTime time) {
  std::error_code error;
  if (!std::filesystem::is_symlink(path, error))
    std::filesystem::last_write_time(path, time, error);
  if (error && error != std::errc::no_such_file_or_directory) {
    throw std::filesystem::filesystem_error("cannot touch", path, error);
  }
}

void remove_file(const Path& path) { std::filesystem::remove(path); }

std::uint64_t free_space(const Path& directory) {
  return std::filesystem::space(directory).available;
}

std::string name_to_open(const Path& path) { return path.string(); }

}  // namespace tightkv::detail::system
