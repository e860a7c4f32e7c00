#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "cells/model.h"
#include "system/mapping.h"

namespace tightkv::llama {

/// Copies of a batch's new rows, from the node that writes them to the one that attends. That is
/// one layer's at a time as a rule, so the same memory serves them all.
class Staging {
 public:
  explicit Staging(const Cache& cache) : cache_(cache), parts_(2 * cache.options().layers.size()) {}

  /// `rows` is [tokens, 1, heads * dim], in float32 or float16. If there are flags, only the tokens
  /// that are `wanted` count.
  void add(Part part, const Tensor& rows, std::span<const std::uint8_t> wanted);

  [[nodiscard]] bool has(Part part) const { return parts_[number_of(cache_, part)].floats != 0; }

  /// [tokens, heads, dim], in float32.
  [[nodiscard]] MutableTensor rows(Part part);

  void release(int layer) noexcept;
  void release_all() noexcept;

 private:
  /// In the host's heap, these would keep a prompt's megabytes resident, and pin what is around
  /// them.
  struct Copy {
    detail::system::Mapping memory;
    std::size_t floats = 0;
  };

  const Cache& cache_;
  std::vector<Copy> parts_;
  std::array<Copy, 2> unused_;  // By Side.
};

}  // namespace tightkv::llama
