// What the files of this folder share. They need Windows 10.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#ifndef __GLIBCXX__
#error "Build with MinGW's libstdc++: in other libraries, path::string() is not UTF-8."
#endif

#define WIN32_LEAN_AND_MEAN
#include <windows.h>

namespace tightkv::detail::system {

struct CloseObject {
  void operator()(HANDLE handle) const { CloseHandle(handle); }
};
using Object = std::unique_ptr<void, CloseObject>;

struct FreeLocal {
  void operator()(void* memory) const { LocalFree(memory); }
};
using LocalMemory = std::unique_ptr<void, FreeLocal>;

/// Half a surrogate pair, which a file's name may have, becomes U+FFFD.
std::string utf8_of(std::wstring_view text);

/// The text of a call that takes a buffer and its length, and that returns the length of the text
/// if that is less. Empty if the call fails.
template <class Call>
std::wstring text_from(const Call& call) {
  for (std::wstring text(MAX_PATH, 0);; text.resize(2 * text.size())) {
    const DWORD length = call(text.data(), static_cast<DWORD>(text.size()));
    if (length < text.size()) return text.erase(length);
  }
}

/// The whole path, in the form that may be longer than 260 characters.
std::wstring long_form(const std::filesystem::path& path);

bool means_missing(DWORD error);

/// `error` is a value of GetLastError.
[[noreturn]] void fail_with(const char* action, const std::filesystem::path& path, DWORD error);

/// Lets in only this user, the system and its administrators.
SECURITY_ATTRIBUTES* private_to_user();

}  // namespace tightkv::detail::system
