#include "system/environment.h"

#include "system/files.h"
#include "system/windows/calls.h"

namespace tightkv::detail::system {

/// getenv would give the local code page, and only what this library's C runtime has seen.
std::string variable(const char* name) {
  const std::string_view letters = name;
  const std::wstring wide_name(letters.begin(), letters.end());
  return utf8_of(text_from([&](wchar_t* buffer, DWORD length) {
    return GetEnvironmentVariableW(wide_name.c_str(), buffer, length);
  }));
}

Path home_folder() { return path_of(variable("USERPROFILE")); }

}  // namespace tightkv::detail::system
