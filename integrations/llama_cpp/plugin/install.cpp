// The plugin changes three functions of ggml's CPU device in place, and adds no device of its own.
// So weights stay mapped or repacked as they were, and graphs are cut no further.
#include "plugin/install.h"

#include <atomic>
#include <mutex>
#include <utility>

#include "buffer/hooks.h"
#include "graph/compute.h"
#include "plugin/messages.h"
#include "plugin/settings.h"
#include "store/devices.h"
#include "store/pieces.h"
#include "system/libraries.h"

namespace tightkv::llama {
namespace {

using ggml::Backend;
using ggml::Device;

// Never freed, as ggml may call the plugin while the program exits.
const ggml::Host* hooked = nullptr;
Backend* (*stock_init_backend)(Device*, const char*) = nullptr;
bool (*stock_supports)(Device*, ggml::BufferType*) = nullptr;
std::atomic<Compute> stock_compute = nullptr;

void mention_a_gpu() {
  for (std::size_t i = 0; i < hooked->backend_dev_count(); ++i) {
    Device* device = hooked->backend_dev_get(i);
    const int type = hooked->backend_dev_type(device);
    if (type == ggml::kGpuDevice ||
        (type == ggml::kIntegratedGpuDevice && hooked->layout.api_version >= 2)) {
      return report({"leaving any layers on the GPU ", hooked->backend_dev_name(device),
                     " to llama.cpp's own cache, because tightkv runs on the CPU; pass "
                     "-ngl 0 to have them all served"});
    }
  }
}

Backend* init_backend(Device* device, const char* params) {
  Backend* backend = stock_init_backend(device, params);
  if (backend == nullptr) return nullptr;
  const Compute ours = [](Backend* own, ggml::Graph* graph) {
    return compute_with_store(*hooked, stock_compute, own, graph);
  };
  if (stock_compute.exchange(std::exchange(hooked->layout.graph_compute(backend), ours)) ==
      nullptr) {
    mention_a_gpu();
  }
  return backend;
}

bool supports(Device* device, ggml::BufferType* type) {
  return CacheBuffer::of(type) != nullptr || stock_supports(device, type);
}

/// Returns false if there is no CPU device yet.
bool hook(const void* caller) {
  const ggml::Functions functions(caller);
  Device* cpu = functions.backend_dev_by_type(ggml::kCpuDevice);
  if (cpu == nullptr) return false;
  // `tightkv run` may start a host that has the plugin installed.
  if (detail::system::library_exports(reinterpret_cast<const void*>(ggml::kInitBackend(cpu)),
                                      "tightkv_llama_plugin"))
    return true;
  auto found = std::make_unique<ggml::Host>(functions, cpu);
  detail::system::keep_loaded(reinterpret_cast<const void*>(&hook));
  watch_buffers(*found);
  hooked = found.release();
  stock_init_backend = std::exchange(ggml::kInitBackend(cpu), init_backend);
  stock_supports = std::exchange(ggml::kSupportsBufferType(cpu), supports);
  return true;
}

}  // namespace

std::optional<int> install(const void* caller) noexcept {
  static std::mutex mutex;
  static bool tried = false;
  const std::lock_guard lock(mutex);
  try {
    if (!std::exchange(tried, true) && !hook(caller)) {
      tried = false;
      report({"not loading, because ggml has no CPU back end yet; load that first"});
    }
    if (hooked != nullptr && store_is_asked_for()) hook_devices(*hooked);
  } catch (const ggml::UnknownHost& unknown) {
    report({"leaving every layer to llama.cpp's own cache, because this llama.cpp is unknown: ",
            unknown.what(), "; use a release that tightkv's manual lists, or a newer tightkv"});
  } catch (const std::exception& failure) {
    report({"not loading: ", explain(failure)});
  }
  return hooked != nullptr ? std::optional(hooked->layout.api_version) : std::nullopt;
}

}  // namespace tightkv::llama
