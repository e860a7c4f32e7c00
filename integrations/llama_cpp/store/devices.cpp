#include "store/devices.h"

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "cells/cell.h"
#include "store/buffer_watch.h"
#include "store/pieces.h"

namespace tightkv::llama {
namespace {

using ggml::Backend;
using ggml::Buffer;
using ggml::BufferType;
using ggml::Device;

/// For about a hundred graphs.
constexpr std::size_t kMostNodesNoted = 1 << 18;

struct StockDevice {
  Backend* (*init_backend)(Device*, const char*) = nullptr;
  BufferType* (*buffer_type)(Device*) = nullptr;
  BufferType* (*host_buffer_type)(Device*) = nullptr;
  Buffer* (*buffer_from_memory)(Device*, void*, std::size_t, std::size_t) = nullptr;
  bool (*supports_op)(Device*, const ggml::Tensor*) = nullptr;
  Compute compute = nullptr;
};

struct HookedDevices {
  const ggml::Host& host;
  std::mutex mutex{};
  std::map<Device*, StockDevice> devices{};
  std::map<BufferType*, Buffer* (*)(BufferType*, std::size_t)> allocators{};
  std::unordered_map<const ggml::Tensor*, decltype(ggml::Tensor::src)> sources{};
};

std::atomic<HookedDevices*> hooked_devices = nullptr;

StockDevice stock_of(Device* device) {
  HookedDevices& all = *hooked_devices;
  const std::lock_guard lock(all.mutex);
  return all.devices.at(device);
}

Buffer* with_watch(Buffer* buffer) {
  if (buffer != nullptr) watch_new_buffer(buffer);
  return buffer;
}

Buffer* alloc_and_watch(BufferType* type, std::size_t bytes) {
  HookedDevices& all = *hooked_devices;
  std::unique_lock lock(all.mutex);
  // A CacheBuffer's type is a copy of the CPU's.
  const auto stock =
      all.allocators.at(all.allocators.contains(type) ? type : all.host.backend_cpu_buffer_type());
  lock.unlock();
  return with_watch(stock(type, bytes));
}

BufferType* hook_type(BufferType* type) noexcept try {
  HookedDevices& all = *hooked_devices;
  const std::lock_guard lock(all.mutex);
  if (type != nullptr && ggml::kAllocBuffer(type) != alloc_and_watch) {
    all.allocators[type] = ggml::kAllocBuffer(type);
    ggml::kAllocBuffer(type) = alloc_and_watch;
  }
  return type;
} catch (const std::bad_alloc&) {
  return type;  // Its buffers are watched once a graph uses them, and have no store.
}

/// ggml names one "Vulkan0#inp_pos#0".
bool is_copy(const HookedDevices& all, const ggml::Tensor& tensor) {
  return tensor.op == all.host.ops.none && std::strchr(tensor.name.data(), '#') != nullptr;
}

/// ggml asks this of every node before it cuts the graph into pieces.
bool note_sources(Device* device, const ggml::Tensor* node) {
  HookedDevices& all = *hooked_devices;
  try {
    const std::lock_guard lock(all.mutex);
    if (all.sources.size() == kMostNodesNoted) all.sources.clear();
    auto& sources = all.sources[node];
    for (std::size_t i = 0; i < sources.size(); ++i) {
      if (node->src[i] == nullptr || !is_copy(all, *node->src[i])) sources[i] = node->src[i];
    }
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
    // The graph is then computed.
  }
  return stock_of(device).supports_op(device, node);
}

Backend* init_other_backend(Device* device, const char* params) {
  Backend* backend = stock_of(device).init_backend(device, params);
  if (backend == nullptr) return nullptr;
  HookedDevices& all = *hooked_devices;
  const std::lock_guard lock(all.mutex);
  const Compute ours = [](Backend* own, ggml::Graph* graph) {
    const ggml::Host& host = hooked_devices.load()->host;
    return compute_with_store(host, stock_of(host.layout.device(own)).compute, own, graph);
  };
  // Some devices hand out one back end again and again.
  if (all.devices.contains(all.host.layout.device(backend)) &&
      all.host.layout.graph_compute(backend) != ours)
    all.devices.at(all.host.layout.device(backend)).compute =
        std::exchange(all.host.layout.graph_compute(backend), ours);
  return backend;
}

template <class Function>
Function replace_if_present(Function& slot, std::type_identity_t<Function> ours) {
  return slot != nullptr ? std::exchange(slot, ours) : nullptr;
}

void hook_each_device(HookedDevices& all);

void hook_device(HookedDevices& all, Device* device) {
  const std::lock_guard lock(all.mutex);
  const auto [entry, is_new] = all.devices.try_emplace(device);
  StockDevice& stock = entry->second;
  if (all.host.backend_dev_count() > 1 && stock.supports_op == nullptr)
    stock.supports_op = replace_if_present(ggml::kSupportsOp(device), note_sources);
  if (!is_new) return;
  if (device != all.host.cpu)
    stock.init_backend = replace_if_present(ggml::kInitBackend(device), init_other_backend);
  // Asking for a buffer type would wake a GPU that the program may never use.
  stock.buffer_type = replace_if_present(ggml::kGetBufferType(device), [](Device* own) {
    // A GPU's back end may be loaded after the plugin, as Ollama's is. No weight is placed yet.
    try {
      hook_each_device(*hooked_devices);
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
      // Prompts that reach a device that is not hooked are computed.
    }
    return hook_type(stock_of(own).buffer_type(own));
  });
  stock.host_buffer_type = replace_if_present(ggml::kGetHostBufferType(device), [](Device* own) {
    return hook_type(stock_of(own).host_buffer_type(own));
  });
  stock.buffer_from_memory = replace_if_present(
      ggml::kBufferFromMemory(device),
      [](Device* own, void* memory, std::size_t bytes, std::size_t largest) {
        return with_watch(stock_of(own).buffer_from_memory(own, memory, bytes, largest));
      });
}

void hook_each_device(HookedDevices& all) {
  for (std::size_t i = 0; i < all.host.backend_dev_count(); ++i)
    hook_device(all, all.host.backend_dev_get(i));
}

}  // namespace

void hook_devices(const ggml::Host& host) {
  if (hooked_devices == nullptr) {
    start_watching(host);
    hooked_devices = new HookedDevices{host};
  }
  hook_each_device(*hooked_devices);
  hook_type(host.backend_cpu_buffer_type());
  if (void* others = host.backend_reg_get_proc_address(host.backend_dev_backend_reg(host.cpu),
                                                       "ggml_backend_dev_get_extra_bufts")) {
    for (BufferType** type = reinterpret_cast<BufferType** (*)(Device*)>(others)(host.cpu);
         type != nullptr && *type != nullptr; ++type)
      hook_type(*type);
  }
}

bool devices_are_hooked() noexcept { return hooked_devices != nullptr; }

ggml::Tensor* original_source(const ggml::Tensor& node, std::size_t index) {
  HookedDevices& all = *hooked_devices;
  ggml::Tensor* source = node.src[index];
  if (source == nullptr || !is_copy(all, *source)) return source;
  const std::lock_guard lock(all.mutex);
  const auto known = all.sources.find(&node);
  ggml::Tensor* copied = known != all.sources.end() ? known->second[index] : nullptr;
  std::string_view name = std::strchr(source->name.data(), '#') + 1;
  name = name.substr(0, name.find('#'));  // It may be cut short.
  if (copied == nullptr || copied->ne != source->ne ||
      !std::string_view(copied->name.data()).starts_with(name))
    throw Unservable("a tensor is copied to another device unseen", "use a newer tightkv");
  return copied;
}

}  // namespace tightkv::llama
