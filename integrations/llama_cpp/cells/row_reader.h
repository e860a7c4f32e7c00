#pragma once

#include <cstdint>
#include <vector>

#include "cells/labels.h"
#include "cells/strands.h"
#include "common/scratch.h"

namespace tightkv::llama {

/// Turns pages into float16 rows. All the memory that it needs is set aside.
class RowReader {
 public:
  RowReader(const Cache& cache, const CellTable& cells, Strands& strands, const Labels& labels);

  /// Call after any change to the strands, before reading again.
  void start() noexcept;

  /// Writes the rows of the cells [first, stop), with marks and labels if they are for a `save`.
  /// Those of cells whose layer has no pages for them are left as they are. Returns false
  /// if pages that had left memory are damaged.
  [[nodiscard]] bool read(Part part, Cell first, Cell stop, bool save, std::uint16_t* out) noexcept;

 private:
  /// The last tokens decoded for a short range, since its neighbours will ask for the same pages.
  struct Window {
    const Strand* strand = nullptr;
    Part part;
    bool save = false;
    std::int32_t start = 0;
  };

  /// `find(index)` gives the row for an entry of the strand, or null.
  template <class Find>
  void export_range(const Strand& strand, Part part, std::int64_t start, std::int64_t stop,
                    bool save, const Find& find) const;
  void decode(Part part, Cell first, Cell stop, bool save, std::uint16_t* out);
  void decode_from(const Strand& strand, Part part, Cell first, Cell stop, bool save,
                   std::uint16_t* out);
  const std::uint16_t* row_in_window(const CellState& cell, Part part, bool save);

  const Cache& cache_;
  const CellTable& cells_;
  Strands& strands_;
  const Labels& labels_;
  detail::ScratchReserve reserve_;
  Window window_;
  std::vector<std::uint16_t> window_rows_;
};

}  // namespace tightkv::llama
