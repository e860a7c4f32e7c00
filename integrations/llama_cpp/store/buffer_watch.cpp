#include "store/buffer_watch.h"

#include <atomic>
#include <memory>
#include <string_view>
#include <utility>

#include "store/stores.h"

namespace tightkv::llama {
namespace {

using ggml::Buffer;

struct Watches {
  const ggml::Host& host;
  std::mutex mutex{};
  std::unordered_map<Buffer*, BufferWatch> by_buffer{};
};

std::atomic<Watches*> watches = nullptr;
std::atomic<std::uint64_t> epoch_of_buffers = 0;

/// For a buffer whose functions are the watch's.
BufferWatch& installed_watch(Buffer* buffer) {
  Watches& all = *watches;
  const std::lock_guard lock(all.mutex);
  return all.by_buffer.at(buffer);
}

void forget_weights(BufferWatch& watch) {
  const std::lock_guard lock(watch.weights_mutex);
  if (watch.weights.digests.empty()) return;  // They are being loaded.
  watch.weights = {};
  ++epoch_of_buffers;
}

/// As a cache's tensor has, and the view of one of its streams. Attention's views do not.
bool has_plain_rows(const ggml::Tensor& tensor) {
  const ggml::Tensor& root = ggml::root_of(tensor);
  return tensor.op != watches.load()->host.ops.permute && tensor.ne[0] == root.ne[0] &&
         tensor.nb[1] == root.nb[1];
}

/// The rows that some bytes of a cache's tensor touch. `bytes` is null if they are not at hand.
SavedNames::Rows rows_at(Buffer* buffer, const ggml::Tensor& tensor, std::size_t offset,
                         const void* bytes, std::size_t size) {
  const ggml::Tensor& root = ggml::root_of(tensor);
  const std::size_t row = root.nb[1];
  offset += tensor.view_src != nullptr ? tensor.view_offs : 0;
  const bool whole =
      bytes != nullptr && has_plain_rows(tensor) && offset % row == 0 && size % row == 0;
  return {.tensor = &root,
          .in_first_tensor = root.data == watches.load()->host.backend_buffer_get_base(buffer),
          .hashed = what_is_in(root) != Holds::kValues,
          .first = static_cast<Cell>(offset / row),
          .stop = static_cast<Cell>(detail::ceil_div(offset + size, row)),
          .bytes = {static_cast<const std::byte*>(bytes), whole ? size : 0}};
}

void note_write(BufferWatch& watch, Buffer* buffer, const ggml::Tensor& tensor, std::size_t offset,
                const void* bytes, std::size_t size) {
  BufferWatch::Cache& cache = watch.cache;
  if (what_is_in(ggml::root_of(tensor)) == Holds::kNothing) return forget_weights(watch);
  if (cache.store != nullptr)
    cache.saved.note_write(rows_at(buffer, tensor, offset, bytes, size), cache.names, *cache.store);
}

void watched_memset(Buffer* buffer, ggml::Tensor* tensor, std::uint8_t value, std::size_t offset,
                    std::size_t size) {
  BufferWatch& watch = installed_watch(buffer);
  note_write(watch, buffer, *tensor, offset, nullptr, size);
  watch.stock.memset(buffer, tensor, value, offset, size);
}

void watched_set(Buffer* buffer, ggml::Tensor* tensor, const void* bytes, std::size_t offset,
                 std::size_t size) {
  BufferWatch& watch = installed_watch(buffer);
  note_write(watch, buffer, *tensor, offset, bytes, size);
  watch.stock.set(buffer, tensor, bytes, offset, size);
}

void watched_get(Buffer* buffer, const ggml::Tensor* tensor, void* bytes, std::size_t offset,
                 std::size_t size) {
  BufferWatch& watch = installed_watch(buffer);
  watch.stock.get(buffer, tensor, bytes, offset, size);
  BufferWatch::Cache& cache = watch.cache;
  if (cache.store != nullptr && what_is_in(ggml::root_of(*tensor)) != Holds::kNothing &&
      has_plain_rows(*tensor))
    cache.saved.note_read(rows_at(buffer, *tensor, offset, bytes, size), cache.names, *cache.store);
}

bool watched_copy(Buffer* buffer, const ggml::Tensor* from, ggml::Tensor* to) {
  BufferWatch& watch = installed_watch(buffer);
  note_write(watch, buffer, *to, 0, nullptr, watches.load()->host.nbytes(to));
  return watch.stock.copy(buffer, from, to);
}

void watched_clear(Buffer* buffer, std::uint8_t value) {
  BufferWatch& watch = installed_watch(buffer);
  forget_weights(watch);
  watch.cache.saved.abandon();
  watch.cache.names.forget_all();
  watch.stock.clear(buffer, value);
}

/// A buffer that is built on another has some of the watch's functions already.
template <class Function>
void wrap(Function& slot, Function& stock, Function ours) {
  if (slot != ours) stock = slot;
  if (slot != nullptr) slot = ours;
}

BufferWatch& install_watch(Watches& all, Buffer* buffer) {
  BufferWatch& watch = all.by_buffer[buffer];
  watch.weights = {};
  watch.cache = {};
  watch.stock.set_strided = nullptr;
  watch.stock.get_strided = nullptr;
  wrap(ggml::kMemsetTensor(buffer), watch.stock.memset, &watched_memset);
  wrap(ggml::kSetTensor(buffer), watch.stock.set, &watched_set);
  wrap(ggml::kGetTensor(buffer), watch.stock.get, &watched_get);
  wrap(all.host.layout.copy_tensor(buffer), watch.stock.copy, &watched_copy);
  wrap(all.host.layout.clear(buffer), watch.stock.clear, &watched_clear);
  ++epoch_of_buffers;
  return watch;
}

}  // namespace

Holds what_is_in(const ggml::Tensor& root) {
  std::string_view name = root.name.data();
  // What is computed from one has a name like "cache_k_l0 (copy)".
  if (!name.starts_with("cache_") || name.find(' ') != std::string_view::npos ||
      name.find("_rot_") != std::string_view::npos)
    return Holds::kNothing;
  name = name.substr(0, name.rfind("_l"));
  return name.ends_with('k') ? Holds::kKeys : name.ends_with('v') ? Holds::kValues : Holds::kState;
}

void start_watching(const ggml::Host& host) { watches = new Watches{host}; }

void watch_new_buffer(Buffer* buffer) noexcept try {
  Watches* all = watches;
  if (all == nullptr) return;
  ++epoch_of_buffers;
  std::unique_lock lock(all->mutex);
  BufferWatch& watch = install_watch(*all, buffer);
  lock.unlock();
  watch.cache.store = current_store();
  watch.weights.files = open_model_files();
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  // It is watched once a graph uses it, and has no store.
}

BufferWatch& watch_of(Buffer* buffer) {
  Watches& all = *watches;
  const std::lock_guard lock(all.mutex);
  return ggml::kSetTensor(buffer) == watched_set ? all.by_buffer.at(buffer)
                                                 : install_watch(all, buffer);
}

void close_other_ways(Buffer* buffer) {
  const ggml::Layout& layout = watches.load()->host.layout;
  BufferWatch::Stock& stock = watch_of(buffer).stock;
  if (layout.copy_tensor.word > ggml::kGetStrided.word) {
    if (ggml::kSetStrided(buffer) != nullptr)
      stock.set_strided = std::exchange(ggml::kSetStrided(buffer), nullptr);
    if (ggml::kGetStrided(buffer) != nullptr)
      stock.get_strided = std::exchange(ggml::kGetStrided(buffer), nullptr);
  }
  for (int word = layout.clear.word + 2; word < layout.buffer_type.word; ++word)
    ggml::Slot<Buffer, void*>{word}(buffer) = nullptr;
}

std::uint64_t buffers_epoch() noexcept { return epoch_of_buffers; }

}  // namespace tightkv::llama
