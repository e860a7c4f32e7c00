#include "system/files.h"

namespace tightkv::detail::system {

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
