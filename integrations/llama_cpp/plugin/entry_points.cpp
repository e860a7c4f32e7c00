// The two ways in. Neither runs in a program that never loads ggml.
#include <dlfcn.h>

#include "host/abi.h"
#include "plugin/install.h"
#include "plugin/messages.h"
#include "plugin/status.h"

namespace {

using namespace tightkv::llama;

/// A handle that finds the symbols that the code at `address` uses. The program's global scope
/// lacks those of a library that was opened privately, as Python's extensions are.
void* scope_of(const void* address, const char* symbol) {
  Dl_info info{};
  void* library =
      dladdr(address, &info) != 0 ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  return library != nullptr && dlsym(library, symbol) != nullptr ? library : RTLD_DEFAULT;
}

bool is_in_plugin(const void* address) {
  Dl_info own{};
  Dl_info other{};
  return dladdr(reinterpret_cast<const void*>(&is_in_plugin), &own) != 0 &&
         dladdr(address, &other) != 0 && own.dli_fbase == other.dli_fbase;
}

}  // namespace

/// For GGML_BACKEND_PATH and `ggml_backend_load`. ggml expects a registry, and gets an empty one.
extern "C" [[gnu::visibility("default")]] void* ggml_backend_init() {
  const auto version = install(scope_of(__builtin_return_address(0), "ggml_backend_dev_by_type"));
  if (!version) return nullptr;
  static ggml::RegistryOfNothing registry{
      .api_version = *version,
      // llama-bench labels its figures with every name but "CPU".
      .name = [](ggml::Registry*) { return serves_any_cache() ? "tightkv" : "CPU"; },
      .device_count = [](ggml::Registry*) { return std::size_t{0}; },
      .device = [](ggml::Registry*, std::size_t) -> ggml::Device* { return nullptr; },
      .proc_address = nullptr,
      .context = nullptr};
  return &registry;
}

/// For LD_PRELOAD. llama.cpp calls this for each context, before it makes the cache.
extern "C" [[gnu::visibility("default")]] void* ggml_backend_init_by_type(int type,
                                                                          const char* params) {
  constexpr const char* kName = "ggml_backend_init_by_type";
  void* scope = scope_of(__builtin_return_address(0), kName);
  void* stock = dlsym(scope, kName);
  if (is_in_plugin(stock)) stock = dlsym(RTLD_NEXT, kName);
  if (stock == nullptr) {
    report({"ggml's own ", kName, " cannot be found; run this program without LD_PRELOAD"});
    return nullptr;
  }
  // Other programs on ggml, such as whisper.cpp, have no cache of llama.cpp's.
  if (type == ggml::kCpuDevice && dlsym(scope, "llama_backend_init") != nullptr) install(scope);
  return reinterpret_cast<decltype(&ggml_backend_init_by_type)>(stock)(type, params);
}
