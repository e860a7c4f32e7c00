#include "paging/pool.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "common/scratch.h"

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
  if (Block::of(data)->owners == 0) pool_.free(Block::of(data));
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
  if (Block::of(data)->owners == 0) free(Block::of(data));
}

bool Pool::shared(std::byte* data, std::size_t entries) {
  const std::lock_guard lock(mutex_);
  return Block::of(data)->owners > entries || Block::of(data)->on_file;
}

void Pool::free(Block* block) noexcept {
  if (block->on_file) file_->remove_user(block->place.offset);
  heap_.free(block);
}

bool Pool::is_on_file(std::byte* data) {
  const std::lock_guard lock(mutex_);
  return Block::of(data)->on_file;
}

void Pool::put_on_file(std::span<std::byte* const> blocks) {
  Scratch scratch;
  auto* const bytes = scratch.take<std::byte>(file_->extent_bytes());
  const std::span<FilePlace> places = scratch.span<FilePlace>(blocks.size());
  std::size_t size = 0;
  for (std::size_t i = 0; i < blocks.size(); size += size_of(blocks[i++])) {
    std::memcpy(bytes + size, blocks[i], size_of(blocks[i]));
    places[i] = {size, PageFile::checksum_of({bytes + size, size_of(blocks[i])})};
  }
  std::unique_lock lock(mutex_);
  const std::uint64_t extent = file_->claim_extent();
  lock.unlock();
  try {
    file_->write(extent, {bytes, size});
  } catch (...) {
    lock.lock();
    file_->remove_user(extent);
    throw;
  }
  lock.lock();
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    Block* block = Block::of(blocks[i]);
    if (std::exchange(block->on_file, true)) continue;  // A fork came first.
    block->place = {extent + places[i].offset, places[i].checksum};
    file_->add_user(extent);
  }
  file_->remove_user(extent);
}

Pool::NewBlock Pool::allocate_in_place_of(std::byte* original, std::size_t bytes) {
  const std::lock_guard lock(mutex_);
  Block* block = heap_.allocate(bytes);
  block->on_file = true;
  block->place = Block::of(original)->place;
  file_->add_user(block->place.offset);
  return {block->data(), Retire{this}};
}

void Pool::trim() noexcept {
  const std::lock_guard lock(mutex_);
  if (file_) file_->shrink();
  // Trimming splits huge pages, and costs page faults if the memory is wanted again. Beams and
  // drafts free a little at every step, and must not pay for that.
  if (bytes_ != 0 && bytes_ + std::max(bytes_ / 4, std::size_t{4} << 20) > peak_bytes_) return;
  heap_.trim();
  peak_bytes_ = bytes_;
}

}  // namespace tightkv::detail
