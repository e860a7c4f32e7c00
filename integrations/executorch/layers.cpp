#include "layers.h"

#include <mutex>
#include <unordered_map>

namespace tightkv::executorch_kernels {
namespace {

struct Entry {
  std::int64_t ticket = 0;  // Tells a program from an unloaded one whose memory it now has.
  std::shared_ptr<Layer> layer;
};

struct Registry {
  std::mutex mutex;
  std::unordered_map<const std::int64_t*, Entry> entries;
  std::int64_t last_ticket = 0x746b76'0000000000;  // Unlike anything in fresh memory.
};

Registry& registry() {
  static Registry instance;
  return instance;
}

}  // namespace

std::shared_ptr<Layer> find_layer(const std::int64_t* state) {
  Registry& all = registry();
  const std::lock_guard lock(all.mutex);
  const auto found = all.entries.find(state);
  return found != all.entries.end() && found->second.ticket == *state ? found->second.layer
                                                                      : nullptr;
}

void store_layer(std::int64_t* state, std::shared_ptr<Layer> layer) {
  Registry& all = registry();
  const std::lock_guard lock(all.mutex);
  all.entries[state] = {++all.last_ticket, std::move(layer)};
  *state = all.last_ticket;
}

}  // namespace tightkv::executorch_kernels

void tkv_executorch_release() {
  auto& all = tightkv::executorch_kernels::registry();
  const std::lock_guard lock(all.mutex);
  all.entries.clear();
}
