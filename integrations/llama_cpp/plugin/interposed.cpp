// The way in for LD_PRELOAD: two functions of ggml's that llama.cpp calls early. Neither runs in a
// program that never loads ggml.
#include <dlfcn.h>

#include "host/abi.h"
#include "plugin/install.h"
#include "plugin/messages.h"
#include "plugin/settings.h"
#include "system/libraries.h"

namespace {

using namespace tightkv::llama;
using tightkv::detail::system::function_seen_from;

bool is_in_plugin(const void* address) {
  Dl_info own{};
  Dl_info other{};
  return dladdr(reinterpret_cast<const void*>(&is_in_plugin), &own) != 0 &&
         dladdr(address, &other) != 0 && own.dli_fbase == other.dli_fbase;
}

/// ggml's own function of a name that the plugin exports too.
void* stock_function(const void* caller, const char* name) {
  void* stock = function_seen_from(caller, name);
  if (is_in_plugin(stock)) stock = dlsym(RTLD_NEXT, name);
  if (stock == nullptr)
    report({"ggml's own ", name, " cannot be found; run this program without LD_PRELOAD"});
  return stock;
}

/// Other programs on ggml, such as whisper.cpp, have no cache of llama.cpp's.
bool has_llama(const void* caller) {
  return function_seen_from(caller, "llama_backend_init") != nullptr;
}

}  // namespace

/// llama.cpp calls this for each context, before it makes the cache.
extern "C" [[gnu::visibility("default")]] void* ggml_backend_init_by_type(int type,
                                                                          const char* params) {
  const void* caller = __builtin_return_address(0);
  void* stock = stock_function(caller, "ggml_backend_init_by_type");
  if (stock == nullptr) return nullptr;
  if (type == ggml::kCpuDevice && has_llama(caller)) install(caller);
  return reinterpret_cast<decltype(&ggml_backend_init_by_type)>(stock)(type, params);
}

/// A store must see the weights arrive, and llama.cpp calls this before.
extern "C" [[gnu::visibility("default")]] void ggml_backend_dev_get_props(void* device,
                                                                          void* props) {
  const void* caller = __builtin_return_address(0);
  void* stock = stock_function(caller, "ggml_backend_dev_get_props");
  if (stock == nullptr) return;
  if (store_is_asked_for() && has_llama(caller)) install(caller);
  reinterpret_cast<decltype(&ggml_backend_dev_get_props)>(stock)(device, props);
}
