#include "cells/cell_table.h"

#include <algorithm>
#include <utility>

namespace tightkv::llama {

const CellState CellTable::kUnused;

CellTable::CellTable(int streams, Cell cells_per_stream)
    : cells_per_stream_(cells_per_stream), ends_(streams), chunks_(size() / kChunkCells + 1) {
  for (int stream = 0; stream < streams; ++stream) ends_[stream] = begin_of(stream);
}

void CellTable::reserve(Cell cell) {
  std::unique_ptr<Chunk>& chunk = chunks_[cell >> kChunkBits];
  if (!chunk) chunk = std::make_unique<Chunk>();
}

CellState& CellTable::fill(Cell cell, Token token) noexcept {
  empty(cell);
  ++tokens_;
  Cell& end = ends_[stream_of(cell)];
  end = std::max(end, cell + 1);
  return edit(cell) = {.stamp = ++newest_, .token = token};
}

void CellTable::set_home(Cell cell, Strand* home, std::int32_t index) noexcept {
  CellState& state = edit(cell);
  if (state.home != nullptr) --state.home->homed;
  if (home != nullptr) ++home->homed;
  state.home = home;
  state.index = index;
}

void CellTable::set_not_finite(Cell cell) noexcept {
  if (!std::exchange(edit(cell).not_finite, true)) ++not_finite_;
}

void CellTable::set_restored(Cell cell) noexcept {
  if (!std::exchange(edit(cell).restored, true)) ++restored_;
}

void CellTable::empty(Cell cell) noexcept {
  if ((*this)[cell].stamp == kEmpty) return;
  set_home(cell, nullptr, 0);
  if (edit(cell).not_finite) --not_finite_;
  if (edit(cell).restored) --restored_;
  edit(cell) = {};
  --tokens_;
  ++forgotten_;
}

void CellTable::forget(Cell first, Cell stop) noexcept {
  for (int stream = stream_of(first); first < stop; first = begin_of(++stream)) {
    Cell& end = ends_[stream];
    for (Cell cell = first; cell < std::min(stop, end); ++cell) empty(cell);
    if (stop >= end) end = std::min(end, first);
  }
}

void CellTable::copy_stream(int from, int to) {
  const Cell offset = begin_of(to) - begin_of(from);
  for (Cell cell = begin_of(from); cell < end_of(from); ++cell) reserve(cell + offset);
  for (Cell cell = begin_of(from); cell < end_of(from); ++cell) {
    const CellState& source = (*this)[cell];
    if (source.stamp == kEmpty) continue;
    fill(cell + offset, source.token) = source;
    edit(cell + offset).home = nullptr;
    if (source.not_finite) ++not_finite_;
    if (source.restored) ++restored_;
  }
}

}  // namespace tightkv::llama
