// The way in for a plugin that is part of the llama library, whose calls of two of ggml's functions
// are renamed to these.
#include <ggml-backend.h>

#include "plugin/install.h"
#include "plugin/settings.h"

namespace {

void install_here() { tightkv::llama::install(reinterpret_cast<const void*>(&install_here)); }

}  // namespace

/// By this name a loaded copy of the plugin knows to stay out.
extern "C" [[gnu::visibility("default")]] void tightkv_llama_plugin() {}

/// llama.cpp calls this for each context, before it makes the cache.
extern "C" ggml_backend_t tightkv_backend_init_by_type(enum ggml_backend_dev_type type,
                                                       const char* params) {
  if (type == GGML_BACKEND_DEVICE_TYPE_CPU) install_here();
  return ggml_backend_init_by_type(type, params);
}

/// A store must see the weights arrive, and llama.cpp calls this before.
extern "C" void tightkv_backend_dev_get_props(ggml_backend_dev_t device,
                                              ggml_backend_dev_props* props) {
  if (tightkv::llama::store_is_asked_for()) install_here();
  ggml_backend_dev_get_props(device, props);
}
