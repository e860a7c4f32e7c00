#include "paging/heap.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <new>
#include <string>
#include <utility>

#include "common/arithmetic.h"
#include "system/process.h"

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(memory, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(memory, bytes)
#endif

namespace tightkv::detail {
namespace {

constexpr std::size_t kSlabBytes = system::kHugePageBytes;
constexpr std::size_t kSmallestBlock = 2 * sizeof(Block);
constexpr std::size_t kSmallestTrimmed = std::size_t{32} << 10;

class NoSlab : public std::bad_alloc {
 public:
  [[nodiscard]] const char* what() const noexcept override {
    return "out of memory for another slab of pages; close or evict sequences, or use a smaller "
           "format";
  }
};

Block* at(Block* block, std::ptrdiff_t offset) {
  return reinterpret_cast<Block*>(reinterpret_cast<std::byte*>(block) + offset);
}

Block* above(Block* block) {
  return block->ends_slab ? nullptr : at(block, static_cast<std::ptrdiff_t>(block->extent));
}

Block* below(Block* block) {
  const auto extent = static_cast<std::ptrdiff_t>(block->extent_below);
  return extent == 0 ? nullptr : at(block, -extent);
}

bool is_free(const Block* block) { return block != nullptr && block->bytes == 0; }

void resize(Block* block, std::size_t extent, bool ends_slab) {
  block->extent = extent;
  block->ends_slab = ends_slab;
  if (Block* next = above(block)) next->extent_below = extent;
}

}  // namespace

Heap::~Heap() { release_slab(spare_slab_); }

int Heap::bin_of(std::size_t extent) {
  const int doublings = static_cast<int>(std::bit_width(extent / kSmallestBlock)) - 1;
  const auto eighth = static_cast<int>((extent >> doublings) / (kSmallestBlock / 8) % 8);
  return std::min(doublings * 8 + eighth, kBins - 1);
}

void Heap::link(Block* block) {
  Block*& head = bins_[bin_of(block->extent)];
  block->free_list = {head, nullptr};
  if (head != nullptr) head->free_list.previous = block;
  head = block;
}

void Heap::unlink(Block* block) {
  if (block->free_list.next != nullptr)
    block->free_list.next->free_list.previous = block->free_list.previous;
  Block*& link = block->free_list.previous != nullptr ? block->free_list.previous->free_list.next
                                                      : bins_[bin_of(block->extent)];
  link = block->free_list.next;
}

Block* Heap::find_free(std::size_t extent) {
  for (int bin = bin_of(extent); bin < kBins; ++bin) {
    Block* block = bins_[bin];
    if (block != nullptr && block->extent >= extent) {
      unlink(block);
      return block;
    }
  }
  return nullptr;
}

Block* Heap::add_slab(std::size_t extent) {
  const std::size_t bytes = round_up(extent, kSlabBytes);
  if (spare_slab_ != nullptr && bytes == kSlabBytes) return std::exchange(spare_slab_, nullptr);
  // The first slab has small pages, so that a small cache is small.
  void* memory = allocator_.allocate != nullptr ? allocator_.allocate(allocator_.context, bytes)
                                                : system::map(bytes, reserved_bytes_ != 0);
  if (memory == nullptr) throw NoSlab();
  reserved_bytes_ += bytes;
  auto* slab = new (memory) Block{.extent = bytes, .free_list = {}, .ends_slab = true};
  ASAN_POISON_MEMORY_REGION(slab->data(), bytes - sizeof(Block));
  return slab;
}

void Heap::release_slab(Block* slab) noexcept {
  if (slab == nullptr) return;
  const std::size_t bytes = slab->extent;
  reserved_bytes_ -= bytes;
  ASAN_UNPOISON_MEMORY_REGION(slab, bytes);
  if (allocator_.deallocate != nullptr) {
    allocator_.deallocate(allocator_.context, slab, bytes);
  } else {
    system::unmap(slab, bytes);
  }
}

Block* Heap::allocate(std::size_t bytes) {
  if (bytes > std::numeric_limits<std::size_t>::max() / 2) throw NoSlab();
  const std::size_t extent =
      std::max(kSmallestBlock, sizeof(Block) + round_up(bytes, sizeof(Block)));
  Block* block = find_free(extent);
  if (block == nullptr) block = add_slab(extent);
  if (block->extent - extent >= kSmallestBlock) {
    Block* rest = at(block, static_cast<std::ptrdiff_t>(extent));
    ASAN_UNPOISON_MEMORY_REGION(rest, sizeof(Block));
    new (rest) Block{.free_list = {}, .discarded = block->discarded};
    resize(rest, block->extent - extent, block->ends_slab);
    resize(block, extent, false);
    link(rest);
  }
  block->bytes = std::max<std::size_t>(bytes, 1);
  block->on_file = false;
  ASAN_UNPOISON_MEMORY_REGION(block->data(), bytes);
  return block;
}

void Heap::free(Block* block) noexcept {
  if (Block* next = above(block); is_free(next)) {
    unlink(next);
    resize(block, block->extent + next->extent, next->ends_slab);
  }
  if (Block* previous = below(block); is_free(previous)) {
    unlink(previous);
    resize(previous, previous->extent + block->extent, block->ends_slab);
    block = previous;
  }
  block->bytes = 0;
  block->discarded = false;
  ASAN_POISON_MEMORY_REGION(block->data(), block->extent - sizeof(Block));
  if (block->extent_below != 0 || !block->ends_slab) {
    link(block);
  } else if (spare_slab_ == nullptr && block->extent == kSlabBytes) {
    spare_slab_ = block;
  } else {
    release_slab(block);
  }
}

void Heap::trim() noexcept {
  release_slab(std::exchange(spare_slab_, nullptr));
  if (!may_discard_) return;
  for (int bin = bin_of(kSmallestTrimmed); bin < kBins; ++bin) {
    for (Block* block = bins_[bin]; block != nullptr; block = block->free_list.next) {
      if (!std::exchange(block->discarded, true)) {
        system::discard(block->data(), block->extent - sizeof(Block));
      }
    }
  }
}

}  // namespace tightkv::detail
