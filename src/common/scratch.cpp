#include "common/scratch.h"

#include <algorithm>
#include <memory>
#include <new>
#include <vector>

#include "common/arithmetic.h"
#include "common/sanitizer.h"

#ifdef TIGHTKV_ADDRESS_SANITIZER
#include <sanitizer/asan_interface.h>
#endif

namespace tightkv::detail {
namespace {

constexpr std::size_t kAlignment = 64;
constexpr std::size_t kChunkBytes = std::size_t{512} << 10;
constexpr std::size_t kKeptBytes = std::size_t{8} << 20;  // An idle thread holds no more.

// The address sanitizer knows only whole chunks, so it is told which of their bytes are in arrays.
#ifdef TIGHTKV_ADDRESS_SANITIZER
constexpr std::size_t kGuardBytes = kAlignment;  // After every array.
void allow(const std::byte* memory, std::size_t bytes) {
  __asan_unpoison_memory_region(memory, bytes);
}
void forbid(const std::byte* memory, std::size_t bytes) {
  __asan_poison_memory_region(memory, bytes);
}
#else
constexpr std::size_t kGuardBytes = 0;
void allow(const std::byte* /*memory*/, std::size_t /*bytes*/) {}
void forbid(const std::byte* /*memory*/, std::size_t /*bytes*/) {}
#endif

struct FreeAligned {
  void operator()(std::byte* memory) const {
    ::operator delete (memory, std::align_val_t{kAlignment});
  }
};

struct Chunk {
  std::unique_ptr<std::byte, FreeAligned> memory;
  std::size_t bytes = 0;
};

}  // namespace

struct Scratch::Stack {
  std::vector<Chunk> chunks;
  std::size_t total_bytes = 0;
  std::size_t chunk = 0;
  std::size_t used = 0;
};

Scratch::Stack& Scratch::of_this_thread() {
  thread_local Stack stack;
  return stack;
}

Scratch::Scratch() : stack_(&of_this_thread()), chunk_(stack_->chunk), used_(stack_->used) {}

Scratch::~Scratch() {
  for (std::size_t i = chunk_; i <= stack_->chunk && i < stack_->chunks.size(); ++i) {
    const Chunk& chunk = stack_->chunks[i];
    const std::size_t begin = i == chunk_ ? used_ : 0;
    forbid(chunk.memory.get() + begin, (i == stack_->chunk ? stack_->used : chunk.bytes) - begin);
  }
  stack_->chunk = chunk_;
  stack_->used = used_;
  if (chunk_ == 0 && used_ == 0 && stack_->total_bytes > kKeptBytes) *stack_ = {};
}

void* Scratch::take_bytes(std::size_t bytes) {
  const std::size_t room = round_up(bytes, kAlignment) + kGuardBytes;
  Stack& stack = *stack_;
  while (stack.chunk < stack.chunks.size() && stack.used + room > stack.chunks[stack.chunk].bytes) {
    ++stack.chunk;
    stack.used = 0;
  }
  if (stack.chunk == stack.chunks.size()) {
    // The slack lets an array that grows with the context do so for a while in the same chunk.
    Chunk chunk{nullptr, std::max(kChunkBytes, room + room / 2)};
    chunk.memory.reset(
        static_cast<std::byte*>(::operator new (chunk.bytes, std::align_val_t{kAlignment})));
    forbid(chunk.memory.get(), chunk.bytes);
    stack.chunks.push_back(std::move(chunk));
    stack.total_bytes += stack.chunks.back().bytes;
  }
  std::byte* array = stack.chunks[stack.chunk].memory.get() + stack.used;
  stack.used += room;
  allow(array, bytes);
  return array;
}

ScratchReserve::ScratchReserve(std::size_t bytes) : stack_(std::make_unique<Scratch::Stack>()) {
  lend_to([&] { Scratch().take<std::byte>(bytes); });
}

ScratchReserve::~ScratchReserve() = default;

void ScratchReserve::swap_with_thread() { std::swap(*stack_, Scratch::of_this_thread()); }

}  // namespace tightkv::detail
