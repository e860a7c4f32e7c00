#include "cells/cell_cache.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace tightkv::llama {

CellCache::CellCache(std::vector<LayerRows> tensors, int streams, Cell cells_per_stream,
                     CacheOptions settings)
    : tensors_(std::move(tensors)),
      settings_(std::move(settings)),
      cells_(streams, cells_per_stream),
      served_(tensors_.size(), -1),
      first_shifted_layer_(layers()) {}

std::size_t CellCache::bytes() const {
  return pages_ ? pages_->cache().stats().bytes + served_tensors_->remainder_bytes() : 0;
}

void CellCache::serve(const ModelDescription& model) {
  CacheOptions options = settings_;
  options.layers.clear();
  std::vector<LayerRows> tensors;
  ModelDescription described;
  for (int layer = 0; layer < layers(); ++layer) {
    const std::optional<LayerShape>& shape = model[layer].shape;
    served_[layer] = shape ? static_cast<int>(tensors.size()) : -1;
    if (!shape) continue;
    LayerOptions& own = options.layers.emplace_back(settings_.layers.front());
    own.kv_heads = shape->heads;
    own.head_dim = shape->key_dim;
    own.value_dim = shape->value_dim;
    own.latent = shape->latent;
    own.rope = model[layer].rope;
    tensors.push_back(tensors_[layer]);
    described.push_back(model[layer]);
  }
  served_tensors_ =
      std::make_unique<ServedTensors>(std::move(tensors), std::move(described), cells_, settings_);
  pages_ = std::make_unique<PagedCells>(options, *served_tensors_, cells_, restored_);
}

/// Calls `visit(tensor, offset, bytes)` for all of the served tensors that may hold a token.
template <class Visit>
void CellCache::for_each_used_range(const Visit& visit) const {
  for (int layer = 0; layer < layers(); ++layer) {
    for (int stream = 0; serves(layer) && stream < cells_.streams(); ++stream) {
      const Cell first = cells_.begin_of(stream);
      const std::size_t used = cells_.end_of(stream) - first;
      const LayerShape& shape = *description_of(layer).shape;  // NOLINT(*-optional-access)
      for (const Part part : {Part{layer, kKeys}, Part{layer, kValues}}) {
        const std::size_t row = rows(part).row_bytes;
        const bool by_channel = part.side == kValues && shape.by_channel;
        if (used * row != 0)
          visit(part, first * row, (by_channel ? cells_.cells_per_stream() : used) * row);
      }
    }
  }
}

/// The pages lie where the rows must go, so those wait elsewhere meanwhile.
void CellCache::leave_pages() {
  struct Range {
    std::byte* home;
    std::size_t offset;
    std::size_t size;
  };
  std::vector<Range> ranges;
  std::size_t bytes = 0;
  for_each_used_range([&](Part part, std::size_t offset, std::size_t size) {
    ranges.push_back({rows(part).data + offset, std::exchange(bytes, bytes + size), size});
  });
  const detail::system::Mapping waiting(bytes + 1, false);
  auto next = ranges.begin();
  for_each_used_range([&](Part part, std::size_t offset, std::size_t size) {
    read(part, offset, {waiting.data() + next++->offset, size}, Reading::kToCompute);
  });
  pages_.reset();
  served_tensors_.reset();
  for (const auto& [home, offset, size] : ranges) {
    std::memcpy(home, waiting.data() + offset, size);
    detail::system::discard(waiting.data() + offset, size);
  }
}

void CellCache::expose() {
  const bool was_paged = pages_ != nullptr;
  if (was_paged) leave_pages();
  cells_.for_each_token([&](Cell cell) {
    CellState& state = cells_.edit(cell);
    if (was_paged || state.origin == Origin::kRestored) state.origin = Origin::kExposed;
    state.token.position = -1;  // The code may be a shift.
    state.unshifted = false;
  });
}

void CellCache::begin_batch(std::span<const NewToken> tokens) {
  if (pages_) return void(pages_->begin_batch(tokens));
  for (const auto& [cell, token] : tokens) {
    cells_.reserve(cell);
    cells_.fill(cell, token);
  }
}

void CellCache::drop_unused(Cell first, Cell stop) noexcept {
  if (pages_) served_tensors_->forget(first, stop);
  cells_.forget(first, stop);
}

CellCache::Cells CellCache::cells_at(Part part, std::size_t offset, std::size_t bytes) const {
  const std::size_t row = rows(part).row_bytes;
  return {static_cast<Cell>(offset / row), static_cast<Cell>(detail::ceil_div(offset + bytes, row)),
          offset % row == 0 && bytes % row == 0};
}

bool CellCache::read(Part part, std::size_t offset, std::span<std::byte> out,
                     Reading reading) noexcept {
  if (serves(part.layer)) return served_tensors_->read(*pages_, paged(part), offset, out, reading);
  std::copy_n(rows(part).data + offset, out.size(), out.data());
  return true;
}

void CellCache::write(Part part, std::size_t offset, std::span<const std::byte> bytes) {
  const auto [first, stop, whole] = cells_at(part, offset, bytes.size());
  if (serves(part.layer)) {
    if (served_tensors_->restore(*pages_, paged(part), offset, bytes)) return;
    expose();
  }
  std::copy(bytes.begin(), bytes.end(), rows(part).data + offset);
  if (!pages_) note_rows_written(part, first, stop);
}

void CellCache::memset(Part part, std::size_t offset, std::size_t bytes, std::byte value) {
  const auto [first, stop, whole] = cells_at(part, offset, bytes);
  // Values may lie by channel, and are never zeroed without their keys.
  if (value == std::byte{} && part.side == kValues) {
    if (!serves(part.layer)) detail::system::zero(rows(part).data + offset, bytes);
    return;
  }
  if (whole && value == std::byte{}) return zero(part, first, stop);
  if (serves(part.layer)) expose();
  std::fill_n(rows(part).data + offset, bytes, value);
}

void CellCache::note_rows_written(Part part, Cell first, Cell stop) {
  const bool starts_tokens = part == Part{};
  if (!std::exchange(restore_begun_, starts_tokens) && starts_tokens) ++restores_;
  if (starts_tokens) cells_.forget(first, stop);
  for (Cell cell = first; cell < stop; ++cell) {
    if (starts_tokens) {
      cells_.reserve(cell);
      CellState& state = cells_.fill(cell, {});
      state.origin = Origin::kRestored;
      state.index = restores_;
    } else if (part.side == kKeys && cells_[cell].stamp != kEmpty &&
               cells_[cell].origin == Origin::kComputed) {
      cells_.edit(cell).origin = Origin::kExposed;
    }
  }
}

void CellCache::zero(Part part, Cell first, Cell stop) noexcept {
  if (serves(part.layer)) return pages_->forget(first, stop);
  if (rows(part).row_bytes == 0) return;
  detail::system::zero(rows(part).of(first), (stop - first) * rows(part).row_bytes);
  if (!pages_) cells_.forget(first, stop);
}

void CellCache::clear() noexcept {
  for (int layer = 0; layer < layers(); ++layer) {
    for (const Side side : {kKeys, kValues}) zero({layer, side}, 0, cells_.size());
  }
}

void CellCache::copy_stream(Part part, int from, int to) {
  if (serves(part.layer)) {
    if (paged(part) == Part{}) pages_->copy_stream(from, to);
    return;
  }
  std::copy(rows(part).of(cells_.begin_of(from)), rows(part).of(cells_.begin_of(from + 1)),
            rows(part).of(cells_.begin_of(to)));
  if (pages_ || part != Part{}) return;
  cells_.forget(cells_.begin_of(to), cells_.begin_of(to + 1));
  cells_.copy_stream(from, to);
}

std::optional<KeyShift> CellCache::prepare_shift(std::vector<LayerShift> layers,
                                                 std::span<const std::int32_t> by_cell) {
  for (LayerShift& shift : layers) shift.layer = served_[shift.layer];
  return pages_->prepare_shift(layers, by_cell);
}

void CellCache::note_shift(std::span<const std::int32_t> by_cell, int first_layer,
                           bool stretches) noexcept {
  // Another device may cut a shift into pieces, of which only one counts.
  first_shifted_layer_ = std::min(first_shifted_layer_, first_layer);
  if (first_layer != first_shifted_layer_) return;
  cells_.for_each_token([&](Cell cell) {
    CellState& state = cells_.edit(cell);
    const std::int64_t position = std::int64_t{state.token.position} + by_cell[cell];
    if (state.token.position >= 0)
      state.token.position = std::in_range<std::int32_t>(position) && position >= 0
                                 ? static_cast<std::int32_t>(position)
                                 : -1;
    state.moved = state.moved || stretches || by_cell[cell] != 0;
    state.unshifted = false;
  });
}

void CellCache::note_failed_shift(std::span<const std::int32_t> by_cell) noexcept {
  cells_.for_each_token([&](Cell cell) {
    if (by_cell.empty() || by_cell[cell] != 0) cells_.edit(cell).unshifted = true;
  });
}

}  // namespace tightkv::llama
