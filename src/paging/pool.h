#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "paging/heap.h"
#include "paging/page_file.h"

namespace tightkv::detail {

/// The blocks of one cache: who owns them, and what they add up to. Thread-safe.
///
/// A new block has no owner and counts for nothing until its call commits. So `max_bytes` bounds
/// what a call leaves behind, not the exact pages that it needs on the way, and no thread sees
/// another's unfinished call in the total.
class Pool {
 public:
  struct Retire {
    Pool* pool = nullptr;
    void operator()(std::byte* data) const noexcept { pool->retire(data); }
  };
  using NewBlock = std::unique_ptr<std::byte, Retire>;

  /// Exclusive access to the owner counts.
  class Ledger {
   public:
    explicit Ledger(Pool& pool) : pool_(pool), lock_(pool.mutex_) {}

    void add_owner(std::byte* data) noexcept;
    /// Leaves the block allocated, even with no owner.
    void remove_owner(std::byte* data) noexcept;
    /// Removes an owner, and frees the block if that was the last.
    void release(std::byte* data) noexcept;

    [[nodiscard]] std::size_t bytes() const { return pool_.bytes_; }
    [[nodiscard]] std::size_t reserved_bytes() const { return pool_.heap_.reserved_bytes(); }

   private:
    Pool& pool_;
    std::lock_guard<std::mutex> lock_;
  };

  /// `file` may be null.
  Pool(const Allocator& allocator, std::optional<std::size_t> max_bytes,
       std::unique_ptr<PageFile> file = nullptr)
      : heap_(allocator), max_bytes_(max_bytes), file_(std::move(file)) {}

  /// Says that the allocator's slabs are the system's plain memory, so `trim` may discard holes.
  void allow_discarding() { heap_.allow_discarding(); }

  /// Aligned to 64 bytes, with any contents.
  NewBlock allocate(std::size_t bytes);
  NewBlock allocate_zeroed(std::size_t bytes);

  /// Call when a block leaves a lane. One made by the current call is freed at once; an older one
  /// waits for the commit. Null is ignored.
  void retire(std::byte* data) noexcept;

  /// Whether the block must stay as it is: it has owners beside so many `entries` of the caller's,
  /// which may be reading it, or it is on file.
  bool shared(std::byte* data, std::size_t entries = 1);

  /// Null unless pages may leave memory.
  [[nodiscard]] const PageFile* file() const { return file_.get(); }

  bool is_on_file(std::byte* data);

  /// Gives blocks a place in the file, in one extent, which they fit. Throws if the disk is full.
  void put_on_file(std::span<std::byte* const> blocks);

  /// A block with any contents, and the place in the file that `original` has.
  NewBlock allocate_in_place_of(std::byte* original, std::size_t bytes);

  /// Gives free memory back to the system, if much has been freed since the last time.
  void trim() noexcept;

  [[nodiscard]] std::optional<std::size_t> max_bytes() const { return max_bytes_; }

  /// The size that a block was allocated with.
  static std::size_t size_of(std::byte* data) { return Block::of(data)->bytes; }

 private:
  void free(Block* block) noexcept;

  std::mutex mutex_;
  Heap heap_;
  std::optional<std::size_t> max_bytes_;
  std::unique_ptr<PageFile> file_;
  std::size_t bytes_ = 0;
  std::size_t peak_bytes_ = 0;  // Since the last trim.
};

}  // namespace tightkv::detail
