#include "system/files.h"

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

void make_directories(const Path& path) {
  if (fs::is_directory(path)) return;
  if (path.has_relative_path() && path.has_parent_path()) make_directories(path.parent_path());
  make_private_directory(path);
}

std::vector<FileStatus> list_files(const Path& directory) {
  std::vector<FileStatus> files;
  for (const std::string& name : list_names(directory)) {
    if (auto file = status_of(directory / path_of(name))) files.push_back(std::move(*file));
  }
  return files;
}

bool long_untouched(const Path& path) {
  const auto file = status_of(path);
  return file && file->modified < FileTime::clock::now() - std::chrono::hours(1);
}

}  // namespace tightkv::detail::system
