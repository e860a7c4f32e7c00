#include "paging/pool.h"

#include <algorithm>
#include <cstring>

namespace tightkv::detail {

void Pool::Ledger::add_owner(std::byte* data) noexcept {
  Block* block = Block::of(data);
  if (block->owners++ == 0) pool_.bytes_ += sizeof(Block) + block->bytes;
}

void Pool::Ledger::remove_owner(std::byte* data) noexcept {
  Block* block = Block::of(data);
  pool_.peak_bytes_ = std::max(pool_.peak_bytes_, pool_.bytes_);
  if (--block->owners == 0) pool_.bytes_ -= sizeof(Block) + block->bytes;
}

void Pool::Ledger::release(std::byte* data) noexcept {
  remove_owner(data);
  if (Block::of(data)->owners == 0) pool_.heap_.free(Block::of(data));
}

Pool::NewBlock Pool::allocate(std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  return {heap_.allocate(bytes)->data(), Retire{this}};
}

Pool::NewBlock Pool::allocate_zeroed(std::size_t bytes) {
  NewBlock block = allocate(bytes);
  std::memset(block.get(), 0, bytes);
  return block;
}

void Pool::retire(std::byte* data) noexcept {
  if (data == nullptr) return;
  const std::lock_guard lock(mutex_);
  if (Block::of(data)->owners == 0) heap_.free(Block::of(data));
}

bool Pool::shared(std::byte* data, std::size_t entries) {
  const std::lock_guard lock(mutex_);
  return Block::of(data)->owners > entries;
}

void Pool::trim() noexcept {
  const std::lock_guard lock(mutex_);
  // Trimming splits huge pages, and costs page faults if the memory is wanted again. Beams and
  // drafts free a little at every step, and must not pay for that.
  if (bytes_ != 0 && bytes_ + std::max(bytes_ / 4, std::size_t{4} << 20) > peak_bytes_) return;
  heap_.trim();
  peak_bytes_ = bytes_;
}

}  // namespace tightkv::detail
