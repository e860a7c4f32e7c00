// The two ways in. Neither runs in a program that never loads ggml.
#include <dlfcn.h>

#include "host/abi.h"
#include "plugin/install.h"
#include "plugin/messages.h"
#include "plugin/status.h"
#include "store/stores.h"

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

/// ggml's own function of a name that the plugin exports too.
void* stock_function(void* scope, const char* name) {
  void* stock = dlsym(scope, name);
  if (is_in_plugin(stock)) stock = dlsym(RTLD_NEXT, name);
  if (stock == nullptr)
    report({"ggml's own ", name, " cannot be found; run this program without LD_PRELOAD"});
  return stock;
}

/// Other programs on ggml, such as whisper.cpp, have no cache of llama.cpp's.
bool has_llama(void* scope) { return dlsym(scope, "llama_backend_init") != nullptr; }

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
  void* stock = stock_function(scope, kName);
  if (stock == nullptr) return nullptr;
  if (type == ggml::kCpuDevice && has_llama(scope)) install(scope);
  return reinterpret_cast<decltype(&ggml_backend_init_by_type)>(stock)(type, params);
}

/// For LD_PRELOAD with a store, which must see the weights arrive. llama.cpp calls this before.
extern "C" [[gnu::visibility("default")]] void ggml_backend_dev_get_props(void* device,
                                                                          void* props) {
  constexpr const char* kName = "ggml_backend_dev_get_props";
  void* scope = scope_of(__builtin_return_address(0), kName);
  void* stock = stock_function(scope, kName);
  if (stock == nullptr) return;
  if (store_is_asked_for() && has_llama(scope)) install(scope);
  reinterpret_cast<decltype(&ggml_backend_dev_get_props)>(stock)(device, props);
}
