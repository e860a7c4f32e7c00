#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "paging/heap.h"
#include "system/files.h"

namespace tightkv::detail {

/// The file for the pages that leave a cache's memory. It has no name, so no store's bound and no
/// other process can remove it, and a crash leaves nothing behind. It is read, never mapped, so
/// whatever befalls it is an error and no signal.
///
/// It is cut into extents of one size, each with neighbouring pages of one lane.
class PageFile {
 public:
  /// Makes the folder if need be.
  PageFile(system::Path folder, std::size_t extent_bytes);

  [[nodiscard]] std::size_t extent_bytes() const { return extent_bytes_; }

  /// A child of fork() shares the file with its parent, and so only reads it.
  [[nodiscard]] bool may_write() const;

  // One thread at a time calls these.

  /// The offset of a free extent, whose one user is now the caller.
  std::uint64_t claim_extent();
  void add_user(std::uint64_t offset) noexcept { ++users_[offset / extent_bytes_]; }
  void remove_user(std::uint64_t offset) noexcept;

  /// Gives the disk back the free extents at the end.
  void shrink() noexcept;

  // Any threads call these.

  static std::uint64_t checksum_of(std::span<const std::byte> page);
  void write(std::uint64_t offset, std::span<const std::byte> bytes) const;

  /// These throw SnapshotError.
  void read(std::uint64_t offset, std::span<std::byte> bytes) const;
  void verify(const FilePlace& place, std::span<const std::byte> page) const;

 private:
  [[noreturn]] void refuse_as(const char* fault) const;

  system::Path folder_;
  system::NamelessFile file_;
  std::size_t extent_bytes_;
  long writer_;                       // A process.
  std::vector<std::uint32_t> users_;  // For each extent: the blocks that have a place in it.
  std::size_t first_free_ = 0;        // No extent before it is free.
};

}  // namespace tightkv::detail
