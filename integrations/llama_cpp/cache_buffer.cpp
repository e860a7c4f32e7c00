#include "cache_buffer.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <map>
#include <memory>
#include <utility>

#include "own_graph.h"
#include "report.h"

namespace tightkv::llama {
namespace {

using ggml::Buffer;
using ggml::Tensor;

constexpr std::size_t kBytesWorthThreads = std::size_t{1} << 19;

/// Never freed, as ggml may call the plugin while the program exits.
struct Buffers {
  const ggml::Host& host;
  std::array<void*, ggml::kMostBufferTypeWords> cache_type{};
  Buffer* (*stock_alloc)(ggml::BufferType*, std::size_t) = nullptr;
  std::atomic<void (*)(Buffer*)> stock_free = nullptr;
  std::mutex mutex{};
  std::map<Buffer*, std::unique_ptr<Takeover>> takeovers{};
}* buffers = nullptr;

Takeover& takeover_of(Buffer* buffer) {
  const std::lock_guard lock(buffers->mutex);
  return *buffers->takeovers.find(buffer)->second;
}

/// The whole pages of a buffer.
std::span<std::byte> pages_of(Buffer* buffer) {
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  void* start = buffers->host.backend_buffer_get_base(buffer);
  std::size_t bytes = buffers->host.backend_buffer_get_size(buffer);
  if (std::align(page, page, start, bytes) == nullptr) return {};
  return {static_cast<std::byte*>(start), bytes / page * page};
}

std::byte* address(const Tensor* tensor, std::size_t offset) {
  return static_cast<std::byte*>(tensor->data) + offset;
}

/// Some bytes of a tensor, locked, and as cells if they are whole rows of a served cache.
class Access {
 public:
  Access(const Tensor* tensor, std::size_t offset, std::size_t bytes) {
    const Takeover::Member* member = member_of(tensor);
    if (member == nullptr) return;
    lock_ = std::unique_lock(member->owner->mutex);
    CellCache* served = member->owner->cache();
    if (served == nullptr) return;
    const std::size_t start = address(tensor, offset) - address(member->tensor, 0);
    const std::size_t row = member->tensor->nb[1];
    if (start % row != 0 || bytes % row != 0) {
      served->stage_everything();
      return;
    }
    cache = served;
    part = member->part;
    first = static_cast<Cell>(start / row);
    stop = static_cast<Cell>((start + bytes) / row);
  }

  CellCache* cache = nullptr;  // Null if the tensor's own memory is to be used.
  Part part;
  Cell first = 0;
  Cell stop = 0;

 private:
  std::unique_lock<std::mutex> lock_;
};

/// These calls cannot fail in ggml, so the next decode does, until the cache is cleared.
void lose_tokens(const Tensor* tensor, const std::exception& failure) {
  report({"a write to the cache failed, and its tokens are lost: ", explain(failure)});
  if (const Takeover::Member* member = member_of(tensor)) {
    const std::lock_guard lock(member->owner->mutex);
    member->owner->forget_everything();
  }
}

void get_tensor(Buffer* /*buffer*/, const Tensor* tensor, void* out, std::size_t offset,
                std::size_t bytes) try {
  const Access access(tensor, offset, bytes);
  if (access.cache == nullptr) return void(std::memcpy(out, address(tensor, offset), bytes));
  const auto read = [&] {
    access.cache->read(access.part, access.first, access.stop, static_cast<std::byte*>(out));
  };
  if (bytes < kBytesWorthThreads) return read();
  run_with_team(buffers->host, member_of(tensor)->owner->team, read);
} catch (const std::exception& failure) {
  report({"the state being saved gets NaN, and must not be restored: ", explain(failure)});
  std::memset(out, 0xff, bytes);
}

void set_tensor(Buffer* /*buffer*/, Tensor* tensor, const void* rows, std::size_t offset,
                std::size_t bytes) try {
  const Access access(tensor, offset, bytes);
  if (access.cache == nullptr) return void(std::memcpy(address(tensor, offset), rows, bytes));
  access.cache->write(access.part, access.first, access.stop, static_cast<const std::byte*>(rows));
} catch (const std::exception& failure) {
  lose_tokens(tensor, failure);
}

void memset_tensor(Buffer* buffer, Tensor* tensor, std::uint8_t value, std::size_t offset,
                   std::size_t bytes) try {
  if (member_of(tensor) == nullptr) return void(std::memset(address(tensor, offset), value, bytes));
  const std::vector<std::uint8_t> rows(bytes, value);
  set_tensor(buffer, tensor, rows.data(), offset, bytes);
} catch (const std::exception& failure) {
  lose_tokens(tensor, failure);
}

/// Declines all but a copy of one stream to another. ggml then reads and writes the rows itself.
bool copy_tensor(Buffer* /*buffer*/, const Tensor* from, Tensor* to) try {
  if (member_of(to) == nullptr || member_of(from) != member_of(to)) return false;
  const Tensor& root = ggml::root_of(*to);
  const std::size_t stream = root.nb[2];
  if (buffers->host.nbytes(to) != stream || from->view_offs % stream != 0 ||
      to->view_offs % stream != 0 || from->view_offs == to->view_offs) {
    return false;
  }
  const Access access(to, 0, stream);
  if (access.cache == nullptr) return false;
  access.cache->copy_stream(access.part, static_cast<int>(from->view_offs / stream),
                            static_cast<int>(to->view_offs / stream));
  return true;
} catch (const std::exception& failure) {
  lose_tokens(to, failure);
  return true;
}

void clear(Buffer* buffer, std::uint8_t value) {
  Takeover& takeover = takeover_of(buffer);
  const std::lock_guard lock(takeover.mutex);
  takeover.forget_everything();
  auto* start = static_cast<std::byte*>(buffers->host.backend_buffer_get_base(buffer));
  std::byte* end = start + buffers->host.backend_buffer_get_size(buffer);
  // Pages that are given back read as zeros. Locked ones cannot be given back.
  const std::span<std::byte> pages = pages_of(buffer);
  if (value != 0 || pages.empty() || madvise(pages.data(), pages.size(), MADV_DONTNEED) != 0) {
    return std::fill(start, end, std::byte{value});
  }
  std::fill(start, pages.data(), std::byte{});
  std::fill(pages.data() + pages.size(), end, std::byte{});
}

void free_buffer(Buffer* buffer) {
  {
    const std::lock_guard lock(buffers->mutex);
    buffers->takeovers.erase(buffer);
  }
  buffers->stock_free.load()(buffer);
}

void take_over(Buffer* buffer) {
  const ggml::Host& host = buffers->host;
  {
    const std::lock_guard lock(buffers->mutex);
    buffers->takeovers.emplace(buffer, std::make_unique<Takeover>(host, buffer));
  }
  buffers->stock_free = std::exchange(ggml::kFreeBuffer(buffer), free_buffer);
  ggml::kMemsetTensor(buffer) = memset_tensor;
  ggml::kSetTensor(buffer) = set_tensor;
  ggml::kGetTensor(buffer) = get_tensor;
  host.layout.copy_tensor(buffer) = copy_tensor;
  host.layout.clear(buffer) = clear;
  host.layout.buffer_type(buffer) = cache_buffer_type();
  // Otherwise one staged row could take 2 MiB.
  const std::span<std::byte> pages = pages_of(buffer);
  madvise(pages.data(), pages.size(), MADV_NOHUGEPAGE);
}

ggml::Status init_tensor(Buffer* buffer, Tensor* tensor) try {
  if (!Takeover::recognizes(*tensor)) return ggml::kSuccess;
  if (ggml::kFreeBuffer(buffer) != free_buffer) take_over(buffer);
  takeover_of(buffer).adopt(*tensor);
  return ggml::kSuccess;
} catch (const std::exception& failure) {
  report({"the cache cannot be made: ", explain(failure)});
  return ggml::kAllocFailed;
}

Buffer* alloc_buffer(ggml::BufferType* type, std::size_t bytes) {
  Buffer* buffer = buffers->stock_alloc(type, bytes);
  if (buffer != nullptr) ggml::kInitTensor(buffer) = init_tensor;
  return buffer;
}

}  // namespace

void watch_buffers(const ggml::Host& host) {
  buffers = new Buffers{host};
  ggml::BufferType* stock = host.backend_cpu_buffer_type();
  std::memcpy(buffers->cache_type.data(), stock, sizeof(void*) * (host.layout.is_host.word + 3));
  ggml::kBufferTypeName(cache_buffer_type()) = [](ggml::BufferType*) { return "tightkv"; };
  host.layout.is_host(cache_buffer_type()) = [](ggml::BufferType*) { return false; };
  buffers->stock_alloc = std::exchange(ggml::kAllocBuffer(stock), alloc_buffer);
}

ggml::BufferType* cache_buffer_type() {
  return reinterpret_cast<ggml::BufferType*>(buffers->cache_type.data());
}

const Takeover::Member* member_of(const Tensor* tensor) {
  if (tensor == nullptr) return nullptr;
  const Tensor& root = ggml::root_of(*tensor);
  if (root.extra == nullptr || root.buffer == nullptr ||
      buffers->host.layout.buffer_type(root.buffer) != cache_buffer_type()) {
    return nullptr;
  }
  return static_cast<const Takeover::Member*>(root.extra);
}

}  // namespace tightkv::llama
