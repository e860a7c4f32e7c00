#pragma once

#include <chrono>
#include <thread>

#include "system/files.h"
#include "system/windows/calls.h"

namespace tightkv::detail::system {

/// Others may then write, replace and remove the file, as they may on POSIX.
inline constexpr DWORD kShareAll = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;

/// Virus scanners and indexers hold a new file for a moment, and meanwhile it cannot be replaced or
/// removed. Nor can a name be opened while its file is on the way out. So `call`, which returns a
/// value of GetLastError, is repeated for up to half a second.
template <class Call>
DWORD patiently(const Call& call) {
  DWORD error = call();
  for (std::chrono::milliseconds pause(1); pause.count() <= 256; pause *= 2) {
    if (error != ERROR_SHARING_VIOLATION && error != ERROR_ACCESS_DENIED) break;
    std::this_thread::sleep_for(pause);
    error = call();
  }
  return error;
}

/// Calls that return a DWORD give a value of GetLastError, which is ERROR_SUCCESS if they worked.
class OpenFile {
 public:
  /// A file that this makes is private. A directory may be opened too.
  DWORD open(const Path& path, DWORD access, DWORD sharing, DWORD creation, DWORD flags = 0) {
    const std::wstring name = long_form(path);
    HANDLE handle = CreateFileW(name.c_str(), access, sharing, private_to_user(), creation,
                                flags | FILE_FLAG_BACKUP_SEMANTICS, nullptr);
    if (handle == INVALID_HANDLE_VALUE) return GetLastError();
    handle_.reset(handle);
    return ERROR_SUCCESS;
  }

  void close() { handle_.reset(); }

  /// Returns false if the file ends before `bytes` is full.
  [[nodiscard]] bool read(std::uint64_t offset, std::span<std::byte> bytes,
                          const Path& shown) const {
    for (DWORD count = 0; !bytes.empty(); bytes = bytes.subspan(count), offset += count) {
      OVERLAPPED place = at(offset);
      if (ReadFile(get(), bytes.data(), portion(bytes.size()), &count, &place) == 0) {
        if (GetLastError() == ERROR_HANDLE_EOF) return false;
        fail_with("cannot read", shown, GetLastError());
      }
      if (count == 0) return false;
    }
    return true;
  }

  void write(std::uint64_t offset, std::span<const std::byte> bytes, const Path& shown) const {
    for (DWORD count = 0; !bytes.empty(); bytes = bytes.subspan(count), offset += count) {
      OVERLAPPED place = at(offset);
      if (WriteFile(get(), bytes.data(), portion(bytes.size()), &count, &place) == 0)
        fail_with("cannot write", shown, GetLastError());
    }
  }

  DWORD set(FILE_INFO_BY_HANDLE_CLASS kind, void* information, std::size_t bytes) const {
    return SetFileInformationByHandle(get(), kind, information, static_cast<DWORD>(bytes)) != 0
               ? ERROR_SUCCESS
               : GetLastError();
  }

  [[nodiscard]] HANDLE get() const { return handle_.get(); }

 private:
  static OVERLAPPED at(std::uint64_t offset) {
    OVERLAPPED place{};
    place.Offset = static_cast<DWORD>(offset);
    place.OffsetHigh = static_cast<DWORD>(offset >> 32);
    return place;
  }

  /// A network share may refuse a much larger transfer.
  static DWORD portion(std::size_t bytes) { return std::min<std::size_t>(bytes, 16 << 20); }

  Object handle_;
};

}  // namespace tightkv::detail::system
