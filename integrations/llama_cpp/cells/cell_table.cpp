#include "cells/cell_table.h"

#include <algorithm>
#include <utility>

#include "system/process.h"

namespace tightkv::llama {
namespace {

// Giving back takes a system call for each tensor, so it waits for this many cells.
constexpr Cell kCellsWorthGivingBack = 128;

}  // namespace

CellTable::CellTable(std::vector<LayerRows> layers, int streams, Cell cells_per_stream)
    : layers_(std::move(layers)),
      cells_per_stream_(cells_per_stream),
      stamps_(static_cast<std::size_t>(streams) * cells_per_stream, kEmpty),
      staging_(stamps_.size(), kGivenBack) {}

std::size_t CellTable::float16_bytes() const {
  std::size_t bytes = 0;
  for (const LayerRows& layer : layers_) bytes += layer[kKeys].row_bytes + layer[kValues].row_bytes;
  return bytes * stamps_.size();
}

void CellTable::overwrite(Cell cell) {
  stamps_[cell] = ++newest_;
  stage(cell);
}

void CellTable::unstage(Cell cell) {
  if (!staged(cell)) return;
  staging_[cell] = kStale;
  ++stale_cells_;
}

void CellTable::forget(Cell first, Cell stop) {
  for (Cell cell = first; cell < stop; ++cell) {
    stamps_[cell] = kEmpty;
    unstage(cell);
  }
}

void CellTable::share(Cell from, Cell to) {
  stamps_[to] = stamps_[from];
  staged(from) ? stage(to) : unstage(to);
}

void CellTable::give_back(std::span<const int> layers) {
  if (stale_cells_ < kCellsWorthGivingBack) return;
  stale_cells_ = 0;
  const auto unstaged = [&](Cell cell) { return !staged(cell); };
  for_each_range(0, size(), unstaged, [&](Cell first, Cell stop) {
    const std::span<Staging> range = std::span(staging_).subspan(first, stop - first);
    if (std::find(range.begin(), range.end(), kStale) == range.end()) return;
    std::fill(range.begin(), range.end(), kGivenBack);
    for (const int layer : layers) {
      for (const Part part : {Part{layer, kKeys}, Part{layer, kValues}}) {
        detail::system::discard(row(part, first), range.size() * row_bytes(part));
      }
    }
  });
}

}  // namespace tightkv::llama
