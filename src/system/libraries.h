// The shared libraries of this process. Only the llama.cpp plugin asks, so only it links this part.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace tightkv::detail::system {

#ifdef _WIN32
inline constexpr std::string_view kModulePrefix{};
inline constexpr std::string_view kModuleSuffix = ".dll";
#else
inline constexpr std::string_view kModulePrefix = "lib";
inline constexpr std::string_view kModuleSuffix = ".so";  // CMake's modules have it on a Mac too.
#endif

/// The function of that name that the code at `caller` would be linked to, or null. That code's
/// library may have been opened privately, as Python's extensions are.
void* function_seen_from(const void* caller, const char* name);

/// Whether the very library that holds `address` exports that name.
bool library_exports(const void* address, const char* name);

/// The absolute path by which the library or program that holds `address` was loaded, or none.
std::filesystem::path file_holding(const void* address);

std::filesystem::path program_file();

/// Loads a library, calls its `int name()`, and lets go of it. Returns 0 if any of that fails.
int call_in_library(const std::filesystem::path& library, const char* name);

/// What to give a host that loads a library by a narrow name. On Windows it would read a path in
/// the local code page, so this loads the library itself.
std::string name_for_host(const std::filesystem::path& library);

/// Keeps the library that holds `address` loaded for the rest of the process's life.
void keep_loaded(const void* address);

}  // namespace tightkv::detail::system
