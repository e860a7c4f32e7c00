// What ggml calls when it loads the plugin as a back end: from GGML_BACKEND_PATH, through
// `ggml_backend_load`, or from its own folder.
#include "host/abi.h"
#include "plugin/drop_in.h"
#include "plugin/install.h"
#include "plugin/status.h"

#ifdef _WIN32
#define TIGHTKV_FOR_GGML extern "C" __declspec(dllexport)
#else
#define TIGHTKV_FOR_GGML extern "C" [[gnu::visibility("default")]]
#endif

/// By this name one copy of the plugin knows another.
TIGHTKV_FOR_GGML void tightkv_llama_plugin() {}

/// ggml loads the file with the highest score, and none that scores 0.
TIGHTKV_FOR_GGML int ggml_backend_score() {
  using namespace tightkv::llama;
  if (!is_drop_in()) return 1;
  return can_stand_in(__builtin_return_address(0)) ? 1 << 30 : 0;
}

/// ggml expects a registry, and gets an empty one.
TIGHTKV_FOR_GGML void* ggml_backend_init() {
  using namespace tightkv::llama;
  const void* caller = __builtin_return_address(0);
  if (is_drop_in() && !stand_in(caller)) return nullptr;
  const auto version = install(caller);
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
