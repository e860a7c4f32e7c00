#pragma once

#include <cstddef>
#include <unordered_map>

#include "storage/contents.h"

namespace tightkv::detail {

/// The memory that a set of contents keeps alive: their tables, and each block once.
class HeldBytes {
 public:
  /// Changes nothing if it throws.
  void add(const Contents& contents);
  void remove(const Contents& contents) noexcept;

  [[nodiscard]] std::size_t total() const { return total_; }

 private:
  std::unordered_map<std::byte*, std::size_t> users_;
  std::size_t total_ = 0;
};

}  // namespace tightkv::detail
