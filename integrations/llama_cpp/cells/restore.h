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

  /// Whether a write to the first tensor would be more of this restore.
  [[nodiscard]] bool in_first_tensor() const { return first_tensor_open_; }

  /// Returns the tokens once every part is whole. After an exception it is of no more use.
  Arrival* write(Part part, Cell first, Cell stop, const std::byte* rows);

 private:
  struct Incoming {
    detail::system::Mapping rows;
    std::size_t tokens = 0;
    bool imported = false;
  };

  /// Those of the first tensor.
  [[nodiscard]] std::size_t first_parts() const { return is_latent(cache_) ? 2 : 1; }
  void extend_first_tensor(Part part, Cell first, Cell stop, const std::byte* rows);
  void close_first_tensor(Cell first_of_next);
  Arrival* import_whole_parts();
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
  bool first_tensor_open_ = true;
  std::size_t parts_imported_ = 0;
  std::optional<Arrival> arrival_;
};

}  // namespace tightkv::llama
