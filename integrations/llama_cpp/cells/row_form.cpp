#include "cells/row_form.h"

#include <algorithm>
#include <cstring>

#include "attention/query_form.h"
#include "formats/rotation.h"

namespace tightkv::llama {
namespace {

using detail::kMaxHeadDim;

constexpr std::array kBothSides{kKeys, kValues};

/// Returns whether they are all finite.
bool load_halves(const void* halves, std::size_t count, float* to) {
  return detail::active_kernels().load_row(static_cast<const std::byte*>(halves), DType::kFloat16,
                                           1, static_cast<int>(count),
                                           to) < detail::overflow_of(DType::kFloat32);
}

void store_halves(const float* from, std::size_t count, void* halves) {
  detail::active_kernels().store_row(from, static_cast<int>(count), static_cast<std::byte*>(halves),
                                     DType::kFloat16, 1);
}

}  // namespace

RowForm::RowForm(const Rows& tensor, Side side, const LayerShape& shape, int mixed)
    : heads_(shape.heads),
      dims_{side == kKeys ? static_cast<std::size_t>(shape.key_dim) : 0,
            side == kValues || shape.latent ? static_cast<std::size_t>(shape.value_dim) : 0},
      mixed_(side == kKeys ? mixed : 0),
      quantized_(tensor.blocks.has_value()),
      grid_(tensor.grid) {
  if (grid_ && dim() % grid_->numbers != 0)
    throw Unservable("their heads are no whole blocks", "give -ctk and -ctv the same type");
}

std::span<const Side> RowForm::sides() const {
  const std::span from_first = std::span(kBothSides).subspan(dims_[kKeys] != 0 ? 0 : 1);
  return dims_[kValues] != 0 ? from_first : from_first.first(1);
}

std::size_t RowForm::head_bytes() const {
  return quantized_ && grid_ ? grid_->bytes_of(dim()) : sizeof(std::uint16_t) * dim();
}

std::size_t RowForm::head_remainder_bytes() const {
  return grid_ ? grid_->remainder_bytes_of(dim()) : 0;
}

void RowForm::dequantize(const std::byte* head, std::uint16_t* halves, std::byte* remainder) const {
  const BlockType& grid = *grid_;  // NOLINT(*-optional-access)
  const auto count = static_cast<std::int64_t>(dim());
  alignas(64) std::array<float, kMaxHeadDim> floats;
  if (quantized_) {
    grid.to_floats(head, floats.data(), count);
    grid.keep_remainder(head, dim(), remainder);
    detail::hadamard({floats.data(), dim()}, mixed_);
    return store_halves(floats.data(), dim(), halves);
  }
  std::memcpy(halves, head, head_bytes());
  if (!load_halves(head, dim(), floats.data())) return;
  std::array<std::byte, 2 * kMaxHeadDim> blocks;
  grid.from_floats(floats.data(), blocks.data(), count);
  grid.keep_remainder(blocks.data(), dim(), remainder);
}

void RowForm::quantize(const std::uint16_t* halves, const std::byte* remainder,
                       std::byte* head) const {
  const BlockType& grid = *grid_;  // NOLINT(*-optional-access)
  alignas(64) std::array<float, kMaxHeadDim> floats;
  // In every type, those bytes are NaN.
  if (!load_halves(halves, dim(), floats.data()))
    return void(std::memset(head, 0xff, head_bytes()));
  detail::hadamard({floats.data(), dim()}, mixed_);
  if (quantized_) return grid.quantize(floats.data(), dim(), remainder, head);
  if (remainder != nullptr) {
    std::array<std::byte, 2 * kMaxHeadDim> blocks;
    grid.quantize(floats.data(), dim(), remainder, blocks.data());
    grid.to_floats(blocks.data(), floats.data(), static_cast<std::int64_t>(dim()));
  }
  store_halves(floats.data(), dim(), head);
}

void RowForm::decode(const std::byte* row, const Halves& to, std::byte* remainder) const {
  std::array<std::uint16_t, kMaxHeadDim> halves;
  for (std::size_t head = 0; head < heads_; ++head, row += head_bytes()) {
    if (grid_) {
      dequantize(row, halves.data(), remainder + head * head_remainder_bytes());
    } else {
      std::memcpy(halves.data(), row, head_bytes());
    }
    std::copy_n(halves.data(), dims_[kValues], to[kValues] + head * dims_[kValues]);
    std::copy_n(halves.data() + dims_[kValues], dims_[kKeys], to[kKeys] + head * dims_[kKeys]);
  }
}

void RowForm::encode(const Halves& from, const std::byte* remainder, std::byte* row) const {
  std::array<std::uint16_t, kMaxHeadDim> halves;
  for (std::size_t head = 0; head < heads_; ++head, row += head_bytes()) {
    std::copy_n(from[kValues] + head * dims_[kValues], dims_[kValues], halves.data());
    std::copy_n(from[kKeys] + head * dims_[kKeys], dims_[kKeys], halves.data() + dims_[kValues]);
    if (grid_) {
      quantize(halves.data(),
               remainder != nullptr ? remainder + head * head_remainder_bytes() : nullptr, row);
    } else {
      std::memcpy(row, halves.data(), head_bytes());
    }
  }
}

}  // namespace tightkv::llama
