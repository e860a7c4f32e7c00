#include "cells/slabs.h"

#include <algorithm>
#include <memory>

#include "system/process.h"

namespace tightkv::llama {
namespace {

namespace system = detail::system;
constexpr std::size_t kSlabBytes = system::kHugePageBytes;

}  // namespace

Slabs::~Slabs() { keep_freed(false); }

Slabs::Slabs(std::span<const std::span<std::byte>> ranges) {
  std::size_t bytes = 0;
  for (const std::span<std::byte> range : ranges) {
    bytes += range.size();
    if (!ranges_.empty() && std::to_address(ranges_.back().end()) == range.data()) {
      ranges_.back() = {ranges_.back().data(), ranges_.back().size() + range.size()};
    } else {
      ranges_.push_back(range);
    }
  }
  free_.reserve(bytes / kSlabBytes);
}

void Slabs::take_ranges() noexcept {
  for (const std::span<std::byte> range : ranges_) {
    system::zero(range.data(), range.size());
    void* slab = range.data();
    for (std::size_t left = range.size(); std::align(kSlabBytes, kSlabBytes, slab, left) != nullptr;
         left -= kSlabBytes) {
      free_.push_back(slab);
      slab = static_cast<std::byte*>(slab) + kSlabBytes;
    }
  }
  std::reverse(free_.begin(), free_.end());
}

Allocator Slabs::allocator() {
  return {[](void* self, std::size_t bytes) { return static_cast<Slabs*>(self)->allocate(bytes); },
          [](void* self, void* slab, std::size_t bytes) {
            static_cast<Slabs*>(self)->deallocate(slab, bytes);
          },
          this};
}

void* Slabs::allocate(std::size_t bytes) noexcept {
  const bool huge_pages =
      in_use_ != 0;  // The first has small ones, so that a small cache is small.
  void* slab = nullptr;
  if (bytes != kSlabBytes || free_.empty()) {
    slab = system::map(bytes, huge_pages);
  } else {
    slab = free_.back();
    free_.pop_back();
    if (resident_ == 0) system::prefer_huge_pages(slab, bytes, huge_pages);
    resident_ -= std::min<std::size_t>(resident_, 1);
  }
  if (slab != nullptr) ++in_use_;
  return slab;
}

void Slabs::deallocate(void* slab, std::size_t bytes) noexcept {
  --in_use_;
  const auto holds_it = [&](std::span<std::byte> range) {
    return slab >= range.data() && slab < std::to_address(range.end());
  };
  if (std::none_of(ranges_.begin(), ranges_.end(), holds_it)) return system::unmap(slab, bytes);
  free_.push_back(slab);
  ++resident_;
  if (!keeping_) keep_freed(false);
}

void Slabs::keep_freed(bool keeping) noexcept {
  keeping_ = keeping;
  for (; !keeping && resident_ != 0; --resident_) {
    void* slab = free_[free_.size() - resident_];
    system::zero(slab, kSlabBytes);
    system::prefer_huge_pages(slab, kSlabBytes, false);
  }
}

}  // namespace tightkv::llama
