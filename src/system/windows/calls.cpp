#include "system/windows/calls.h"

#include <cerrno>

#include "common/errors.h"
#include "system/files.h"

namespace tightkv::detail::system {

std::string utf8_of(std::wstring_view text) {
  constexpr std::size_t kMostBytesPerUnit = 3;
  std::string bytes(kMostBytesPerUnit * text.size(), 0);
  bytes.resize(WideCharToMultiByte(CP_UTF8, 0, text.data(), static_cast<int>(text.size()),
                                   bytes.data(), static_cast<int>(bytes.size()), nullptr, nullptr));
  return bytes;
}

Path path_of(std::string_view name) {
  std::wstring wide(name.size(), 0);
  const auto size = static_cast<int>(name.size());
  wide.resize(
      MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, name.data(), size, wide.data(), size));
  if (wide.empty() && size != 0)
    refuse("the path \"", name, "\" is not UTF-8; write or save it as that");
  return wide;
}

Path whole_path(const Path& path) {
  const std::wstring whole = text_from([&](wchar_t* buffer, DWORD length) {
    return GetFullPathNameW(path.c_str(), length, buffer, nullptr);
  });
  if (whole.empty()) fail("cannot find", path, ENOENT);
  return whole;
}

std::wstring long_form(const Path& path) {
  // That form is taken literally, so slashes and dots must be resolved first.
  std::wstring whole = whole_path(path);
  if (whole.starts_with(LR"(\\?\)") || whole.starts_with(LR"(\\.\)")) return whole;
  return whole.starts_with(LR"(\\)") ? LR"(\\?\UNC)" + whole.substr(1) : LR"(\\?\)" + whole;
}

bool means_missing(DWORD error) {
  return error == ERROR_FILE_NOT_FOUND || error == ERROR_PATH_NOT_FOUND ||
         error == ERROR_DELETE_PENDING;
}

void fail_with(const char* action, const Path& path, DWORD error) {
  if (means_missing(error)) fail(action, path, ENOENT);
  if (error == ERROR_DIRECTORY) fail(action, path, ENOTDIR);
  throw std::filesystem::filesystem_error(action, path,
                                          {static_cast<int>(error), std::system_category()});
}

}  // namespace tightkv::detail::system
