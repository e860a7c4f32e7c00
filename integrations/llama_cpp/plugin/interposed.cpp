// The way in for LD_PRELOAD and DYLD_INSERT_LIBRARIES: two functions of ggml's that llama.cpp calls
// early. Neither runs in a program that never loads ggml.
#include <dlfcn.h>

#include "host/abi.h"
#include "plugin/install.h"
#include "plugin/messages.h"
#include "plugin/settings.h"
#include "system/libraries.h"

namespace {

using namespace tightkv::llama;
using tightkv::detail::system::function_seen_from;

/// Other programs on ggml, such as whisper.cpp, have no cache of llama.cpp's.
bool has_llama(const void* caller) {
  return function_seen_from(caller, "llama_backend_init") != nullptr;
}

/// llama.cpp makes a back end for each context, before it makes the cache.
void before_backend(const void* caller, int type) {
  if (type == ggml::kCpuDevice && has_llama(caller)) install(caller);
}

/// A store must see the weights arrive, and llama.cpp asks for a device's properties before.
void before_properties(const void* caller) {
  if (store_is_asked_for() && has_llama(caller)) install(caller);
}

/// A llama.cpp without devices calls neither function, and loads no back end.
[[gnu::constructor]] void mention_a_host_without_devices() {
  if (dlsym(RTLD_DEFAULT, "llama_backend_init") != nullptr &&
      dlsym(RTLD_DEFAULT, "ggml_backend_dev_by_type") == nullptr) {
    report(
        {"leaving every layer to this program's own cache, because its ggml has no place for a "
         "plugin, as in ik_llama.cpp and in old releases; use a recent llama.cpp from upstream"});
  }
  dlerror();  // The program must not take a failure of ours for its own.
}

}  // namespace

#ifdef __APPLE__

// dyld binds every other library's calls to the replacement, and the plugin's own to the original.
// It passes over a pair whose original the program does not have at its start.
extern "C" __attribute__((weak_import)) void* ggml_backend_init_by_type(int type,
                                                                        const char* params);
extern "C" __attribute__((weak_import)) void ggml_backend_dev_get_props(void* device, void* props);

namespace {

void* init_by_type(int type, const char* params) {
  before_backend(__builtin_return_address(0), type);
  return ggml_backend_init_by_type(type, params);
}

void get_props(void* device, void* props) {
  before_properties(__builtin_return_address(0));
  ggml_backend_dev_get_props(device, props);
}

template <class Function>
struct Interposed {
  Function* replacement;
  Function* original;
};

[[gnu::used, gnu::section("__DATA,__interpose")]] constinit const Interposed<decltype(init_by_type)>
    kInitByType{init_by_type, ggml_backend_init_by_type};
[[gnu::used, gnu::section("__DATA,__interpose")]] constinit const Interposed<decltype(get_props)>
    kGetProps{get_props, ggml_backend_dev_get_props};

}  // namespace

#else

namespace {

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

}  // namespace

extern "C" [[gnu::visibility("default")]] void* ggml_backend_init_by_type(int type,
                                                                          const char* params) {
  const void* caller = __builtin_return_address(0);
  void* stock = stock_function(caller, "ggml_backend_init_by_type");
  if (stock == nullptr) return nullptr;
  before_backend(caller, type);
  return reinterpret_cast<decltype(&ggml_backend_init_by_type)>(stock)(type, params);
}

extern "C" [[gnu::visibility("default")]] void ggml_backend_dev_get_props(void* device,
                                                                          void* props) {
  const void* caller = __builtin_return_address(0);
  void* stock = stock_function(caller, "ggml_backend_dev_get_props");
  if (stock == nullptr) return;
  before_properties(caller);
  reinterpret_cast<decltype(&ggml_backend_dev_get_props)>(stock)(device, props);
}

#endif
