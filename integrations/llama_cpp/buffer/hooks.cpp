#include "buffer/hooks.h"

#include <cstring>
#include <memory>
#include <utility>

#include "common/executor.h"
#include "plugin/messages.h"
#include "store/buffer_watch.h"

namespace tightkv::llama {
namespace {

using ggml::Buffer;
using ggml::Tensor;

const ggml::Host* watched = nullptr;
Buffer* (*stock_alloc)(ggml::BufferType*, std::size_t) = nullptr;

CacheBuffer* owner_of(Buffer* buffer) {
  return CacheBuffer::of(watched->layout.buffer_type(buffer));
}

std::byte* address(const Tensor* tensor, std::size_t offset) {
  return static_cast<std::byte*>(tensor->data) + offset;
}

/// A place in a tensor, whose cache is locked meanwhile.
class Access {
 public:
  Access(const Tensor* tensor, std::size_t offset_in_view) {
    const CacheBuffer::Member* member = member_of(tensor);
    if (member == nullptr) return;
    owner = member->owner;
    lock_ = std::unique_lock(owner->mutex);
    threads_.emplace(owner->team.size());
    cache = owner->cache();
    part = member->part;
    offset = address(tensor, offset_in_view) - address(member->tensor, 0);
  }

  CacheBuffer* owner = nullptr;
  CellCache* cache = nullptr;  // Null if the tensor's own memory is to be used.
  Part part;
  std::size_t offset = 0;

 private:
  std::unique_lock<std::mutex> lock_;
  std::optional<detail::ThreadsForCall> threads_;
};

/// These calls cannot fail in ggml, so a decode that needs the tokens does.
void report_lost_tokens(const std::exception& failure) {
  report(
      {"a write to the cache failed, and the tokens that it brought are lost: ", explain(failure)});
}

/// Another device that attends gets a copy of the cache, through a view with its heads apart. That
/// is worth it for a prompt, but would undo all that pages save if it came with every token.
bool is_copied_for_one_token(const Access& access, Reading reading) {
  return reading == Reading::kToCompute && access.owner->batches.tokens_written() == 1;
}

void get_tensor(Buffer* /*buffer*/, const Tensor* tensor, void* out, std::size_t offset,
                std::size_t bytes) try {
  Access access(tensor, offset);
  const Reading reading =
      tensor->op == watched->ops.permute ? Reading::kToCompute : Reading::kToSave;
  if (access.cache != nullptr && is_copied_for_one_token(access, reading)) {
    access.owner->leave("their attention does not run on the CPU; pass -ngl 0 and --no-op-offload");
    access.cache = nullptr;
  }
  if (access.cache == nullptr) return void(std::memcpy(out, address(tensor, offset), bytes));
  const bool whole = access.cache->read(access.part, access.offset,
                                        {static_cast<std::byte*>(out), bytes}, reading);
  const bool follows_whole = std::exchange(access.owner->last_read_was_whole, whole);
  if (!whole && (follows_whole || access.part == Part{}))
    report({"the state being saved has lost tokens, and gets NaN for them; read its text again"});
} catch (const std::exception& failure) {
  report({"the cache cannot be read, and gives NaN: ", explain(failure)});
  std::memset(out, 0xff, bytes);
}

void set_tensor(Buffer* /*buffer*/, Tensor* tensor, const void* rows, std::size_t offset,
                std::size_t bytes) try {
  const Access access(tensor, offset);
  if (access.cache == nullptr) return void(std::memcpy(address(tensor, offset), rows, bytes));
  const std::int64_t before = access.cache->restored().tokens;
  access.cache->write(access.part, access.offset, {static_cast<const std::byte*>(rows), bytes});
  if (access.cache->restored().tokens != before) access.owner->announce();
} catch (const std::exception& failure) {
  report_lost_tokens(failure);
}

void memset_tensor(Buffer* /*buffer*/, Tensor* tensor, std::uint8_t value, std::size_t offset,
                   std::size_t bytes) try {
  const Access access(tensor, offset);
  if (access.cache == nullptr) return void(std::memset(address(tensor, offset), value, bytes));
  access.cache->memset(access.part, access.offset, bytes, std::byte{value});
} catch (const std::exception& failure) {
  report_lost_tokens(failure);
}

/// Declines all but a copy of one stream to another. ggml then reads and writes the rows itself.
bool copy_tensor(Buffer* /*buffer*/, const Tensor* from, Tensor* to) try {
  if (member_of(to) == nullptr || member_of(from) != member_of(to)) return false;
  const std::size_t stream = ggml::root_of(*to).nb[2];
  if (watched->nbytes(to) != stream || from->view_offs % stream != 0 ||
      to->view_offs % stream != 0 || from->view_offs == to->view_offs) {
    return false;
  }
  const Access access(to, 0);
  if (access.cache == nullptr) return false;
  access.cache->copy_stream(access.part, static_cast<int>(from->view_offs / stream),
                            static_cast<int>(to->view_offs / stream));
  return true;
} catch (const std::exception& failure) {
  report_lost_tokens(failure);
  return true;
}

void clear(Buffer* buffer, std::uint8_t value) {
  CacheBuffer& owner = *owner_of(buffer);
  const std::lock_guard lock(owner.mutex);
  owner.clear(std::byte{value});
}

ggml::Status adopt_tensor(Buffer* buffer, Tensor* tensor) try {
  if (CacheBuffer::recognizes(*tensor)) owner_of(buffer)->adopt(*tensor);
  return ggml::kSuccess;
} catch (const std::exception& failure) {
  report({"the cache cannot be made: ", explain(failure)});
  return ggml::kAllocFailed;
}

/// Gives the buffer memory and functions of the plugin's own.
void take_over(Buffer* buffer) {
  auto owner = std::make_unique<CacheBuffer>(*watched);
  ggml::kFreeBuffer(buffer)(buffer);
  // ggml falls back on the basic functions for any that is missing. So none that a later release
  // fills in, such as `get_tensor_n`, can reach the memory unseen.
  for (int word = 0; word < watched->layout.buffer_type.word; ++word)
    ggml::Slot<Buffer, void*>{word}(buffer) = nullptr;
  owner->allocate(watched->backend_buffer_get_size(buffer));
  ggml::kFreeBuffer(buffer) = [](Buffer* own) { delete owner_of(own); };
  ggml::kGetBase(buffer) = [](Buffer* own) -> void* { return owner_of(own)->base(); };
  ggml::kInitTensor(buffer) = adopt_tensor;
  ggml::kMemsetTensor(buffer) = memset_tensor;
  ggml::kSetTensor(buffer) = set_tensor;
  ggml::kGetTensor(buffer) = get_tensor;
  watched->layout.copy_tensor(buffer) = copy_tensor;
  watched->layout.clear(buffer) = clear;
  watched->layout.buffer_type(buffer) = owner.release()->type();
  watch_new_buffer(buffer);
}

ggml::Status init_first_tensor(Buffer* buffer, Tensor* tensor) try {
  ggml::kInitTensor(buffer) = nullptr;
  if (!CacheBuffer::recognizes(*tensor) || tensor->data != watched->backend_buffer_get_base(buffer))
    return ggml::kSuccess;
  take_over(buffer);
  tensor->data = watched->backend_buffer_get_base(buffer);
  return adopt_tensor(buffer, tensor);
} catch (const std::exception& failure) {
  report({"the cache cannot be made: ", explain(failure)});
  return ggml::kAllocFailed;
}

Buffer* alloc_buffer(ggml::BufferType* type, std::size_t bytes) {
  // A CacheBuffer's type is asked for plain memory, to save a state in.
  Buffer* buffer = stock_alloc(watched->backend_cpu_buffer_type(), bytes);
  if (buffer != nullptr && CacheBuffer::of(type) == nullptr)
    ggml::kInitTensor(buffer) = init_first_tensor;
  return buffer;
}

}  // namespace

void watch_buffers(const ggml::Host& host) {
  watched = &host;
  stock_alloc = std::exchange(ggml::kAllocBuffer(host.backend_cpu_buffer_type()), alloc_buffer);
}

const CacheBuffer::Member* member_of(const Tensor* tensor) {
  if (tensor == nullptr) return nullptr;
  const Tensor& root = ggml::root_of(*tensor);
  if (root.extra == nullptr || root.buffer == nullptr || owner_of(root.buffer) == nullptr)
    return nullptr;
  return static_cast<const CacheBuffer::Member*>(root.extra);
}

}  // namespace tightkv::llama
