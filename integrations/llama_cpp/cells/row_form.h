#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "cells/model.h"

namespace tightkv::llama {

/// Turns a row of one of llama.cpp's tensors into the float16 rows that pages take, and back. Those
/// have keys as RoPE left them, and a latent apart. It allocates nothing.
class RowForm {
 public:
  using Halves = std::array<std::uint16_t*, 2>;  // By Side.

  RowForm(const Rows& tensor, Side side, const LayerShape& shape, int mixed);

  /// The sides that a row has.
  [[nodiscard]] std::span<const Side> sides() const;
  [[nodiscard]] std::size_t size_of(Side side) const { return heads_ * dims_[side]; }

  /// Without any padding that the tensor has.
  [[nodiscard]] std::size_t row_bytes() const { return heads_ * head_bytes(); }
  [[nodiscard]] std::size_t remainder_bytes() const { return heads_ * head_remainder_bytes(); }
  [[nodiscard]] bool changes_nothing() const { return !grid_ && sides().size() == 1; }

  void decode(const std::byte* row, const Halves& to, std::byte* remainder) const;
  /// `remainder` may be null.
  void encode(const Halves& from, const std::byte* remainder, std::byte* row) const;

 private:
  [[nodiscard]] std::size_t dim() const { return dims_[kKeys] + dims_[kValues]; }
  [[nodiscard]] std::size_t head_bytes() const;
  [[nodiscard]] std::size_t head_remainder_bytes() const;
  void dequantize(const std::byte* head, std::uint16_t* halves, std::byte* remainder) const;
  void quantize(const std::uint16_t* halves, const std::byte* remainder, std::byte* head) const;

  std::size_t heads_;
  std::array<std::size_t, 2> dims_;  // By Side; 0 for one that it lacks.
  int mixed_;
  bool quantized_;
  std::optional<BlockType> grid_;
};

}  // namespace tightkv::llama
