// What directories say of their files. MinGW's std::filesystem keeps only whole seconds, cannot set
// a directory's time, and stops at 260 characters.
#include <cerrno>

#include "system/files.h"
#include "system/windows/open_file.h"

namespace tightkv::detail::system {
namespace {

using Ticks = std::chrono::duration<std::int64_t, std::ratio<1, 10'000'000>>;
constexpr std::chrono::seconds kFrom1601To1970(11'644'473'600);

std::uint64_t joined(DWORD high, DWORD low) { return std::uint64_t{high} << 32 | low; }

FileTime time_from(const FILETIME& time) {
  const Ticks since_1601(
      static_cast<std::int64_t>(joined(time.dwHighDateTime, time.dwLowDateTime)));
  return std::chrono::file_clock::from_sys(
      std::chrono::sys_time<Ticks>(since_1601 - kFrom1601To1970));
}

/// From the file itself, since its directory may lag behind. None if it is missing.
std::optional<BY_HANDLE_FILE_INFORMATION> look_at(const Path& path) {
  OpenFile file;
  const DWORD error =
      patiently([&] { return file.open(path, FILE_READ_ATTRIBUTES, kShareAll, OPEN_EXISTING); });
  if (means_missing(error)) return std::nullopt;
  if (error != ERROR_SUCCESS) fail_with("cannot look at", path, error);
  BY_HANDLE_FILE_INFORMATION found{};
  if (GetFileInformationByHandle(file.get(), &found) == 0)
    fail_with("cannot look at", path, GetLastError());
  return found;
}

}  // namespace

std::vector<std::string> list_names(const Path& directory) {
  std::vector<std::string> names;
  WIN32_FIND_DATAW entry{};
  HANDLE search = FindFirstFileExW(long_form(directory / L"*").c_str(), FindExInfoBasic, &entry,
                                   FindExSearchNameMatch, nullptr, FIND_FIRST_EX_LARGE_FETCH);
  if (search == INVALID_HANDLE_VALUE) {
    if (means_missing(GetLastError())) return names;
    fail_with("cannot list", directory, GetLastError());
  }
  const std::unique_ptr<void, decltype(&FindClose)> closer(search, FindClose);
  do {
    const std::wstring_view name = entry.cFileName;
    if (name != L"." && name != L"..") names.push_back(utf8_of(name));
  } while (FindNextFileW(search, &entry) != 0);
  if (GetLastError() != ERROR_NO_MORE_FILES) fail_with("cannot list", directory, GetLastError());
  return names;
}

std::optional<FileStatus> status_of(const Path& path) {
  OpenFile file;
  BY_HANDLE_FILE_INFORMATION found{};
  FILE_ATTRIBUTE_TAG_INFO kind{};
  if (file.open(path, FILE_READ_ATTRIBUTES, kShareAll, OPEN_EXISTING,
                FILE_FLAG_OPEN_REPARSE_POINT) != ERROR_SUCCESS ||
      GetFileInformationByHandle(file.get(), &found) == 0 ||
      (found.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) != 0)
    return std::nullopt;
  // Links are reparse points, but so are the regular files of OneDrive.
  if (GetFileInformationByHandleEx(file.get(), FileAttributeTagInfo, &kind, sizeof(kind)) != 0 &&
      (kind.FileAttributes & FILE_ATTRIBUTE_REPARSE_POINT) != 0 &&
      IsReparseTagNameSurrogate(kind.ReparseTag) != 0)
    return std::nullopt;
  return FileStatus{utf8_of(path.filename().native()),
                    joined(found.nFileSizeHigh, found.nFileSizeLow),
                    time_from(found.ftLastWriteTime)};
}

Path file_to_replace(const Path& path) {
  Path whole = whole_path(path);
  if (whole.native().starts_with(LR"(\\.\)"))
    fail("cannot replace a device or a pipe", path, EINVAL);
  const auto found = look_at(whole);
  if (!found) return whole;
  if ((found->dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY) != 0)
    fail("cannot replace", path, EISDIR);
  OpenFile file;
  file.open(whole, 0, kShareAll, OPEN_EXISTING);
  const std::wstring target = text_from([&](wchar_t* buffer, DWORD length) {
    return GetFinalPathNameByHandleW(file.get(), buffer, length, 0);
  });
  return target.empty() ? whole : Path(target);  // Some RAM disks cannot tell.
}

bool is_present(const Path& path) { return look_at(path).has_value(); }

FileTime last_modified(const Path& path) {
  const auto found = look_at(path);
  if (!found) fail_with("cannot look at", path, ERROR_FILE_NOT_FOUND);
  return time_from(found->ftLastWriteTime);
}

void set_modified(const Path& path, FileTime time) {
  OpenFile file;
  DWORD error = patiently([&] {
    return file.open(path, FILE_WRITE_ATTRIBUTES, kShareAll, OPEN_EXISTING,
                     FILE_FLAG_OPEN_REPARSE_POINT);
  });
  FILE_BASIC_INFO times{};  // Zeros change nothing.
  const auto since_1970 = std::chrono::file_clock::to_sys(time).time_since_epoch();
  times.LastWriteTime.QuadPart = (std::chrono::floor<Ticks>(since_1970) + kFrom1601To1970).count();
  if (error == ERROR_SUCCESS) error = file.set(FileBasicInfo, &times, sizeof(times));
  if (error != ERROR_SUCCESS && !means_missing(error)) fail_with("cannot touch", path, error);
}

void remove_file(const Path& path) {
  const DWORD error = patiently([&] {
    OpenFile file;
    FILE_DISPOSITION_INFO fate{TRUE};
    const DWORD opening =
        file.open(path, DELETE, kShareAll, OPEN_EXISTING, FILE_FLAG_OPEN_REPARSE_POINT);
    return opening == ERROR_SUCCESS ? file.set(FileDispositionInfo, &fate, sizeof(fate)) : opening;
  });
  if (error != ERROR_SUCCESS && !means_missing(error)) fail_with("cannot remove", path, error);
}

std::uint64_t free_space(const Path& directory) {
  ULARGE_INTEGER bytes{};
  // A share's name must end with a backslash.
  if (GetDiskFreeSpaceExW(long_form(directory / "").c_str(), &bytes, nullptr, nullptr) == 0)
    fail_with("cannot look at", directory, GetLastError());
  return bytes.QuadPart;
}

std::string name_to_open(const Path& path) { return utf8_of(long_form(path)); }

/// Here a program can set every time that a file has.
std::optional<FileVersion> version_of(const Path& /*path*/) { return std::nullopt; }

/// They would be of no use without their versions.
std::vector<Path> open_files(std::string_view /*magic*/) { return {}; }

}  // namespace tightkv::detail::system
