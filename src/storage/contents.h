// The pages of a sequence, or of a stretch of one, outside any Sequence.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "cache/state.h"

namespace tightkv::detail {

/// Owns nothing.
struct Contents {
  std::vector<Layer> layers;
  std::vector<std::int64_t> protected_positions;
};

/// Contents being put together. Its new blocks are freed with it, unless an owner takes it. Blocks
/// that it borrows must keep their owner for as long as it lives.
class PendingContents : public Contents {
 public:
  /// With an empty lane for each head.
  explicit PendingContents(CacheState& cache);
  PendingContents(PendingContents&&) = default;
  ~PendingContents();

 private:
  Pool& pool_;
};

/// An owner of every block of some contents, which therefore count in the cache's bytes.
class OwnedContents {
 public:
  /// Throws CacheFull.
  OwnedContents(std::shared_ptr<CacheState> cache, PendingContents pending);
  ~OwnedContents();
  OwnedContents(const OwnedContents&) = delete;
  OwnedContents& operator=(const OwnedContents&) = delete;

  [[nodiscard]] const Contents& contents() const { return contents_; }

  /// Of all its blocks, shared or not.
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  std::shared_ptr<CacheState> cache_;
  Contents contents_;
  std::size_t bytes_ = 0;
};

/// Throws CacheFull if `bytes` more would take the cache above its limit.
void check_room_for(CacheState& cache, std::size_t bytes);

/// A sequence that shares the blocks of `contents`, all of which have an owner.
Sequence sequence_from(const std::shared_ptr<CacheState>& cache, Contents contents);

}  // namespace tightkv::detail
