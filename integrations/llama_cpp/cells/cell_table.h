#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "cells/cell.h"

namespace tightkv::llama {

/// One of llama.cpp's own float16 tensors: [cells][heads][dim].
struct Rows {
  std::byte* data = nullptr;
  std::size_t row_bytes = 0;
};

using LayerRows = std::array<Rows, 2>;  // By Side.

/// Which token each cell holds, and whether it is *staged*: present in llama.cpp's own tensors.
/// Tokens arrive there, and once they are in pages the memory under them goes back to the system.
class CellTable {
 public:
  CellTable(std::vector<LayerRows> layers, int streams, Cell cells_per_stream);

  [[nodiscard]] int layers() const { return static_cast<int>(layers_.size()); }
  [[nodiscard]] Cell size() const { return static_cast<Cell>(stamps_.size()); }
  [[nodiscard]] Cell cells_per_stream() const { return cells_per_stream_; }
  [[nodiscard]] std::size_t row_bytes(Part part) const { return rows(part).row_bytes; }
  [[nodiscard]] std::byte* row(Part part, Cell cell) const {
    return rows(part).data + cell * row_bytes(part);
  }

  /// What llama.cpp's own cache takes.
  [[nodiscard]] std::size_t float16_bytes() const;

  [[nodiscard]] Stamp stamp(Cell cell) const { return stamps_[cell]; }
  [[nodiscard]] bool staged(Cell cell) const { return staging_[cell] == kStaged; }
  [[nodiscard]] bool paged_only(Cell cell) const { return stamp(cell) != kEmpty && !staged(cell); }

  /// The cell gets a new token, which is staged.
  void overwrite(Cell cell);
  void stage(Cell cell) { staging_[cell] = kStaged; }
  void unstage(Cell cell);
  void forget(Cell first, Cell stop);

  /// Gives `to` the token of `from`, but copies no rows.
  void share(Cell from, Cell to);

  /// Frees the memory under the unstaged cells of these layers, if there are enough new ones.
  void give_back(std::span<const int> layers);

 private:
  enum Staging : std::uint8_t { kGivenBack, kStaged, kStale };

  [[nodiscard]] const Rows& rows(Part part) const { return layers_[part.layer][part.side]; }

  std::vector<LayerRows> layers_;
  Cell cells_per_stream_;
  std::vector<Stamp> stamps_;
  std::vector<Staging> staging_;
  Stamp newest_ = kEmpty;
  Cell stale_cells_ = 0;  // Since the last `give_back`.
};

/// Calls `visit(first, stop)` for each longest range of cells, within [begin, end), that `pass`.
template <class Pass, class Visit>
void for_each_range(Cell begin, Cell end, const Pass& pass, const Visit& visit) {
  for (Cell first = begin; first < end; ++first) {
    Cell stop = first;
    while (stop < end && pass(stop)) ++stop;
    if (stop != first) visit(first, stop);
    first = stop;
  }
}

}  // namespace tightkv::llama
