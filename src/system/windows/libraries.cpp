#include "system/libraries.h"

#include <vector>

#include "system/windows/calls.h"
// It needs windows.h.
#include <psapi.h>

namespace tightkv::detail::system {
namespace {

namespace fs = std::filesystem;

HMODULE module_holding(const void* address,
                       DWORD flags = GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT) {
  HMODULE module = nullptr;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | flags,
                     static_cast<const wchar_t*>(address), &module);
  return module;
}

void* export_of(HMODULE module, const char* name) {
  return module != nullptr ? reinterpret_cast<void*>(GetProcAddress(module, name)) : nullptr;
}

fs::path file_of(HMODULE module) {
  return text_from(
      [&](wchar_t* buffer, DWORD length) { return GetModuleFileNameW(module, buffer, length); });
}

std::vector<HMODULE> loaded_modules() {
  std::vector<HMODULE> modules;
  for (DWORD bytes = 0;;) {
    const auto room = static_cast<DWORD>(modules.size() * sizeof(HMODULE));
    if (EnumProcessModules(GetCurrentProcess(), modules.data(), room, &bytes) == 0) return {};
    modules.resize(bytes / sizeof(HMODULE));
    if (bytes <= room) return modules;
  }
}

/// What it needs is looked for where ggml would have it looked for. If that is missing, no dialog
/// says so.
HMODULE load_quietly(const fs::path& library) {
  DWORD mode = 0;
  SetThreadErrorMode(SEM_FAILCRITICALERRORS, &mode);
  HMODULE module = LoadLibraryW(fs::path(library).make_preferred().c_str());
  SetThreadErrorMode(mode, nullptr);
  return module;
}

}  // namespace

/// Windows has no scope of symbols, and ggml's functions are spread over several libraries.
void* function_seen_from(const void* caller, const char* name) {
  if (void* own = export_of(module_holding(caller), name)) return own;
  for (HMODULE module : loaded_modules()) {
    if (void* function = export_of(module, name)) return function;
  }
  return nullptr;
}

bool library_exports(const void* address, const char* name) {
  return export_of(module_holding(address), name) != nullptr;
}

fs::path file_holding(const void* address) {
  HMODULE module = module_holding(address);
  return module != nullptr ? file_of(module) : fs::path();
}

fs::path program_file() { return file_of(nullptr); }

int call_in_library(const fs::path& library, const char* name) {
  HMODULE module = load_quietly(library);
  if (module == nullptr) return 0;
  void* function = export_of(module, name);
  const int result = function != nullptr ? reinterpret_cast<int (*)()>(function)() : 0;
  FreeLibrary(module);
  return result;
}

/// A bare name means the library of that name that is loaded already, if there is one.
std::string name_for_host(const fs::path& library) {
  if (load_quietly(library) == nullptr) fail_with("cannot load", library, GetLastError());
  return library.filename().string();
}

void keep_loaded(const void* address) { module_holding(address, GET_MODULE_HANDLE_EX_FLAG_PIN); }

}  // namespace tightkv::detail::system
