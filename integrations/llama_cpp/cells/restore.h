#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "cells/arrival.h"
#include "system/mapping.h"

namespace tightkv::llama {

/// A saved state that llama.cpp is writing to the cache. It writes each part in ranges of cells,
/// the same for every part, and starts with the first layer's keys. A part goes into pages as soon
/// as it is whole and the labels are known, so the state is never held in float16.
class Restore {
 public:
  Restore(const Cache& cache, const Labels& labels, CellTable& table);

  /// Whether a write to the first part would be more of this restore.
  [[nodiscard]] bool in_first_part() const { return first_part_open_; }

  /// Returns the tokens once every part is whole. After an exception it is of no more use.
  Arrival* write(Part part, Cell first, Cell stop, const std::byte* rows);

 private:
  struct Incoming {
    detail::system::Mapping rows;
    std::size_t tokens = 0;
    bool imported = false;
  };

  void extend_first_part(Cell first, Cell stop, const std::byte* rows);
  void close_first_part(Cell first_of_next);
  void import_whole_parts();
  [[nodiscard]] bool can_import(Part part) const;
  [[nodiscard]] std::size_t row_bytes(Part part) const {
    return sizeof(std::uint16_t) * row_size(cache_, part);
  }

  const Cache& cache_;
  const Labels& labels_;
  CellTable& table_;
  std::vector<Part> parts_;
  std::vector<Incoming> incoming_;  // By part.
  std::vector<Cell> cells_;
  bool first_part_open_ = true;
  std::size_t parts_imported_ = 0;
  std::optional<Arrival> arrival_;
};

}  // namespace tightkv::llama
