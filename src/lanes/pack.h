#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "lanes/layer_ref.h"

namespace tightkv::detail {

/// The pages of a lane that keeps only the tokens whose flag is set. They are as few as is
/// worthwhile, and never take more bytes than the old ones. The whole lane must be under edit.
/// Different lanes may be packed at once.
class Packing {
 public:
  Packing(const LayerRef& ref, Lane& lane, std::span<const std::uint8_t> keep);

  [[nodiscard]] std::size_t bytes_freed() const { return bytes_freed_; }

  /// Until this, the lane has the tokens that it had.
  void install();

 private:
  void thin_in_place();

  const LayerRef& ref_;
  Lane& lane_;
  std::span<const std::uint8_t> keep_;
  std::vector<Page> pages_;
  std::vector<NewPage> made_;
  std::size_t bytes_freed_ = 0;
};

}  // namespace tightkv::detail
