#pragma once

#include <cstddef>
#include <memory>
#include <new>

#include "common/arithmetic.h"
#include "system/process.h"

namespace tightkv::detail::system {

/// Memory straight from the system. It costs only the pages that are touched, and leaves nothing
/// behind in the program's heap.
class Mapping {
 public:
  Mapping() = default;

  /// Throws std::bad_alloc.
  Mapping(std::size_t bytes, bool huge_pages)
      : memory_(static_cast<std::byte*>(map(round_up(bytes, kHugePageBytes), huge_pages)),
                {round_up(bytes, kHugePageBytes)}) {
    if (!memory_) throw std::bad_alloc();
  }

  [[nodiscard]] std::byte* data() const { return memory_.get(); }
  [[nodiscard]] std::size_t size() const { return memory_ ? memory_.get_deleter().bytes : 0; }

 private:
  struct Unmap {
    std::size_t bytes;
    void operator()(std::byte* memory) const { unmap(memory, bytes); }
  };

  std::unique_ptr<std::byte, Unmap> memory_{nullptr, {0}};
};

}  // namespace tightkv::detail::system
