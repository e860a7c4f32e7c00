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
      first_shifted_layer_(layers()) {
  for (const LayerRows& layer : tensors_)
    one_row_.resize(std::max({one_row_.size(), layer[kKeys].row_bytes, layer[kValues].row_bytes}));
}

void CellCache::serve(const ModelDescription& model) {
  CacheOptions options = settings_;
  options.layers.clear();
  std::vector<LayerRows> tensors;
  for (int layer = 0; layer < layers(); ++layer) {
    const auto& [shape, rope] = model[layer];
    served_[layer] = shape ? static_cast<int>(tensors.size()) : -1;
    if (!shape) continue;
    LayerOptions& own = options.layers.emplace_back(settings_.layers.front());
    own.kv_heads = shape->heads;
    own.head_dim = shape->key_dim;
    own.value_dim = shape->value_dim;
    own.rope = rope;
    tensors.push_back(tensors_[layer]);
  }
  pages_ = std::make_unique<PagedCells>(options, tensors, cells_, restored_);
}

/// The pages lie where the rows must go, so those wait elsewhere meanwhile.
void CellCache::leave_pages() {
  struct Range {
    Part part;
    Cell first;
    Cell stop;
    std::size_t offset;
  };
  std::vector<Range> ranges;
  std::size_t bytes = 0;
  for (int layer = 0; layer < layers(); ++layer) {
    for (int stream = 0; serves(layer) && stream < cells_.streams(); ++stream) {
      for (const Part part : {Part{layer, kKeys}, Part{layer, kValues}}) {
        const Range& range =
            ranges.emplace_back(Range{part, cells_.begin_of(stream), cells_.end_of(stream), bytes});
        bytes += (range.stop - range.first) * rows(part).row_bytes;
      }
    }
  }
  const detail::system::Mapping waiting(bytes + 1, false);
  for (const auto& [part, first, stop, offset] : ranges) {
    pages_->read(paged(part), first, stop, Reading::kToCompute, waiting.data() + offset);
  }
  pages_.reset();
  for (const auto& [part, first, stop, offset] : ranges) {
    const std::size_t size = (stop - first) * rows(part).row_bytes;
    std::memcpy(rows(part).of(first), waiting.data() + offset, size);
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

CellCache::Cells CellCache::cells_at(Part part, std::size_t offset, std::size_t bytes) const {
  const std::size_t row = rows(part).row_bytes;
  return {static_cast<Cell>(offset / row), static_cast<Cell>(detail::ceil_div(offset + bytes, row)),
          offset % row == 0 && bytes % row == 0};
}

bool CellCache::read(Part part, std::size_t offset, std::span<std::byte> out,
                     Reading reading) noexcept {
  if (!serves(part.layer)) {
    std::copy_n(rows(part).data + offset, out.size(), out.data());
    return true;
  }
  const auto [first, stop, whole] = cells_at(part, offset, out.size());
  if (whole) return pages_->read(paged(part), first, stop, reading, out.data());
  bool found = true;
  const std::size_t row = rows(part).row_bytes;
  for (Cell cell = first; cell < stop; ++cell) {
    found = pages_->read(paged(part), cell, cell + 1, reading, one_row_.data()) && found;
    const std::size_t skipped = cell == first ? offset % row : 0;
    const std::size_t taken = std::min(row - skipped, out.size());
    std::copy_n(one_row_.data() + skipped, taken, out.data());
    out = out.subspan(taken);
  }
  return found;
}

void CellCache::write(Part part, std::size_t offset, std::span<const std::byte> bytes) {
  const auto [first, stop, whole] = cells_at(part, offset, bytes.size());
  if (serves(part.layer)) {
    if (whole && pages_->restore(paged(part), first, stop, bytes.data())) return;
    expose();
  }
  std::copy(bytes.begin(), bytes.end(), rows(part).data + offset);
  if (!pages_) note_rows_written(part, first, stop);
}

void CellCache::memset(Part part, std::size_t offset, std::size_t bytes, std::byte value) {
  const auto [first, stop, whole] = cells_at(part, offset, bytes);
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
    } else if (cells_[cell].stamp != kEmpty && cells_[cell].origin == Origin::kComputed) {
      cells_.edit(cell).origin = Origin::kExposed;
    }
  }
}

void CellCache::zero(Part part, Cell first, Cell stop) noexcept {
  if (serves(part.layer)) return pages_->forget(first, stop);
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

void CellCache::note_shift(std::span<const std::int32_t> by_cell, int first_layer) noexcept {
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
    state.unshifted = false;
  });
}

void CellCache::note_failed_shift(std::span<const std::int32_t> by_cell) noexcept {
  cells_.for_each_token([&](Cell cell) {
    if (by_cell.empty() || by_cell[cell] != 0) cells_.edit(cell).unshifted = true;
  });
}

}  // namespace tightkv::llama
