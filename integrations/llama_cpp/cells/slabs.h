#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "tightkv/options.h"

namespace tightkv::llama {

/// Memory for pages. It comes from the addresses of the tensors that they stand in for, so a limit
/// on address space lets as many tokens in as it does without the plugin. Beyond, it is mapped.
class Slabs {
 public:
  /// The ranges, in ascending order, are in memory from `system::map`.
  explicit Slabs(std::span<const std::span<std::byte>> ranges);
  ~Slabs();
  Slabs(const Slabs&) = delete;
  Slabs& operator=(const Slabs&) = delete;

  /// Until this call the ranges hold rows, and are left alone.
  void take_ranges() noexcept;

  /// While this is set, freed slabs stay resident for the next pages. A restore frees as many as it
  /// fills, and the system takes longer to supply them anew than the restore does.
  void keep_freed(bool keeping) noexcept;

  /// Its functions must be called in turn, as a Cache does.
  [[nodiscard]] Allocator allocator();

 private:
  void* allocate(std::size_t bytes) noexcept;
  void deallocate(void* slab, std::size_t bytes) noexcept;

  std::vector<std::span<std::byte>> ranges_;
  std::vector<void*> free_;   // It has room for them all.
  std::size_t resident_ = 0;  // Of the last in `free_`.
  std::size_t in_use_ = 0;
  bool keeping_ = false;
};

}  // namespace tightkv::llama
