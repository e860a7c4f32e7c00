#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "tightkv/options.h"

namespace tightkv::detail {

/// Where a block's bytes are in the pool's file.
struct FilePlace {
  std::uint64_t offset;
  std::uint64_t checksum;
};

/// The header in front of every block of a slab, free or in use.
struct alignas(64) Block {
  std::size_t extent = 0;        // Bytes up to the next block, this header included.
  std::size_t extent_below = 0;  // That of the block before; 0 for a slab's first.
  std::size_t bytes = 0;         // As asked for; 0 while free.
  std::size_t owners = 0;        // Lanes that hold it, as of the calls that have finished.
  struct Links {
    Block* next;
    Block* previous;
  };
  union {
    Links free_list{};
    FilePlace place;  // If `on_file`.
  };
  bool ends_slab = false;
  bool discarded = false;  // Free, and its physical pages have been given back.
  bool on_file = false;

  static Block* of(std::byte* data) { return reinterpret_cast<Block*>(data) - 1; }
  std::byte* data() { return reinterpret_cast<std::byte*>(this + 1); }
};

/// Cuts blocks of any size from huge-page slabs. Pages come in many sizes (open, sealed, packed),
/// so freed neighbours merge and serve any of them. Not thread-safe.
class Heap {
 public:
  explicit Heap(const Allocator& allocator)
      : allocator_(allocator), may_discard_(allocator.allocate == nullptr) {}
  ~Heap();
  Heap(const Heap&) = delete;
  Heap& operator=(const Heap&) = delete;

  /// Throws std::bad_alloc.
  Block* allocate(std::size_t bytes);
  void free(Block* block) noexcept;

  /// Gives the system back the large holes in slabs that are still in use.
  void trim() noexcept;
  void allow_discarding() { may_discard_ = true; }

  [[nodiscard]] std::size_t reserved_bytes() const { return reserved_bytes_; }

 private:
  static constexpr int kBins = 128;

  static int bin_of(std::size_t extent);
  Block* find_free(std::size_t extent);
  void link(Block* block);
  void unlink(Block* block);
  Block* add_slab(std::size_t extent);
  void release_slab(Block* slab) noexcept;

  Allocator allocator_;
  bool may_discard_;
  std::array<Block*, kBins> bins_{};  // Free lists, eight for each doubling of size.
  Block* spare_slab_ = nullptr;       // Saves a map and an unmap per call at a slab's edge.
  std::size_t reserved_bytes_ = 0;
};

}  // namespace tightkv::detail
