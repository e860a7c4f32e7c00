#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "attention/mask.h"
#include "cells/cell_table.h"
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

  bool biased = false;  // Whether a seen entry may be other than 0, as under ALiBi.
  const std::uint8_t* wanted = nullptr;  // [queries], if only some are to be answered.

  [[nodiscard]] Cell cell(int column) const {
    return first_cell + (cells != nullptr ? cells[column] : column);
  }
};

/// Queries that can attend to one sequence: the `held` cells, and then the batch's own. Each sees
/// a range of those tokens, and from one query to the next neither end of it falls.
struct Run {
  /// The first query that no longer sees a held cell, counted within the run.
  struct Leaving {
    Cell cell;
    std::int32_t query;
  };

  std::vector<int> queries;      // Their indices in the batch.
  std::vector<Cell> held;        // All seen by the first query. They have homes.
  std::vector<Leaving> leaving;  // Such cells must come first in the sequence, in this order.
  std::vector<int> rows;         // The batch's own tokens, in the order in which they are seen.
  std::vector<detail::Sight> sights;  // By query, from the first of all those tokens.
};

/// Groups the queries of the masks, taken in order, into runs. A cell that holds a token and has no
/// home is one of the batch's own. Throws Unservable.
std::vector<Run> find_runs(std::span<const Mask> masks, const CellTable& cells);

/// The same for any cache, whose batch has `written` these cells, one for each of its rows.
std::vector<Run> find_runs(std::span<const Mask> masks, std::span<const std::int64_t> written);

/// For each query, the sum of the entries that it sees.
std::vector<double> biases_of(std::span<const Mask> masks);

}  // namespace tightkv::llama
