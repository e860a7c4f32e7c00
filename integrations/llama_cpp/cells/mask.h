#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "cells/cell.h"
#include "tightkv/tensor.h"

namespace tightkv::llama {

/// What some queries of a batch see: [queries][columns] of 0 for seen and -infinity for hidden.
struct Mask {
  const std::byte* data = nullptr;
  DType dtype = DType::kFloat16;  // Or float32.
  std::size_t row_bytes = 0;
  int queries = 0;
  int columns = 0;
  Cell first_cell = 0;          // That of column 0, or the one that `cells` counts from.
  const Cell* cells = nullptr;  // [columns], if the columns are not consecutive cells.

  [[nodiscard]] Cell cell(int column) const {
    return first_cell + (cells != nullptr ? cells[column] : column);
  }
};

/// Queries that can attend to one sequence.
struct Run {
  std::vector<int> queries;  // Their indices in the batch.
  std::vector<Cell> seen;    // By the first query.
  std::vector<Cell> added;   // What each later query sees besides; empty if they all see the same.

  [[nodiscard]] bool causal() const { return added.size() + 1 == queries.size(); }
};

/// How often a batch's queries may lose sight of old tokens before that counts as a window.
inline constexpr int kMostSlides = 8;

/// The refusal of a cache whose queries keep doing so.
Unservable sliding_window();

/// Groups the queries of the masks, taken in order, into runs. `written` holds each query's own
/// cell, or nothing if the batch writes none. Throws Unservable.
std::vector<Run> find_runs(std::span<const Mask> masks, std::span<const Cell> written);

}  // namespace tightkv::llama
