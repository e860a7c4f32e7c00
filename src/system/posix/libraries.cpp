#include "system/libraries.h"

#include <dlfcn.h>
#ifdef __APPLE__
#include <mach-o/dyld.h>
#endif

#include <array>
#include <climits>
#include <cstdint>
#include <memory>

namespace tightkv::detail::system {
namespace {

namespace fs = std::filesystem;

struct Closer {
  void operator()(void* library) const { dlclose(library); }
};
using Library = std::unique_ptr<void, Closer>;

Dl_info describe(const void* address) {
  Dl_info info{};
  return dladdr(address, &info) != 0 ? info : Dl_info{};
}

/// Null for the program itself.
Library library_holding(const void* address) {
  const char* file = describe(address).dli_fname;
  return Library(file != nullptr ? dlopen(file, RTLD_LAZY | RTLD_NOLOAD) : nullptr);
}

}  // namespace

void* function_seen_from(const void* caller, const char* name) {
  const Library library = library_holding(caller);
  void* function = library ? dlsym(library.get(), name) : nullptr;
  return function != nullptr ? function : dlsym(RTLD_DEFAULT, name);
}

bool library_exports(const void* address, const char* name) {
  const void* found = function_seen_from(address, name);
  return found != nullptr && describe(found).dli_fbase == describe(address).dli_fbase;
}

fs::path file_holding(const void* address) {
  const char* file = describe(address).dli_fname;
  std::error_code error;
  return file != nullptr ? fs::absolute(file, error) : fs::path();
}

fs::path program_file() {
  std::error_code error;
#ifdef __APPLE__
  std::array<char, PATH_MAX> path{};
  std::uint32_t size = path.size();
  return _NSGetExecutablePath(path.data(), &size) == 0 ? fs::canonical(path.data(), error) : "";
#else
  return fs::read_symlink("/proc/self/exe", error);
#endif
}

int call_in_library(const fs::path& library, const char* name) {
  const Library loaded(dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL));
  void* function = loaded ? dlsym(loaded.get(), name) : nullptr;
  return function != nullptr ? reinterpret_cast<int (*)()>(function)() : 0;
}

std::string name_for_host(const fs::path& library) { return library.string(); }

// The handle stays open, since dyld ignores RTLD_NODELETE beside RTLD_NOLOAD.
void keep_loaded(const void* address) {
  [[maybe_unused]] const void* kept = library_holding(address).release();
}

}  // namespace tightkv::detail::system
