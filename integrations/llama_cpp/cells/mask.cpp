#include "cells/mask.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>

#include "common/errors.h"
#include "formats/dtype.h"

namespace tightkv::llama {
namespace {

constexpr int kHeld = -1;

/// The cells of a cache that is served.
struct ServedCells {
  [[nodiscard]] bool holds_token(Cell cell) const {
    return cell >= 0 && cell < table.size() && table[cell].stamp != kEmpty;
  }

  [[nodiscard]] int row_of(Cell cell) const {
    return holds_token(cell) && table[cell].home == nullptr ? table[cell].index : kHeld;
  }

  void check_seen(Cell cell) const {
    if (!holds_token(cell)) {
      detail::refuse("a query attends to cell ", cell,
                     ", which holds no token; clear the sequence, and read its text again");
    }
    if (table[cell].unshifted) {
      detail::refuse("a query attends to cell ", cell,
                     ", whose shift has failed; free some memory, and decode again");
    }
  }

  const CellTable& table;
};

/// Cells of which nothing is known but those that a batch writes.
class WrittenCells {
 public:
  explicit WrittenCells(std::span<const std::int64_t> written) {
    for (int row = 0; row < std::ssize(written); ++row) rows_.emplace_back(written[row], row);
    std::sort(rows_.begin(), rows_.end());
  }

  [[nodiscard]] int row_of(Cell cell) const {
    if (cell < rows_.front().first || cell > rows_.back().first) return kHeld;
    const auto found = std::lower_bound(rows_.begin(), rows_.end(), std::pair(cell, 0));
    return found->first == cell ? found->second : kHeld;
  }

  void check_seen(Cell /*cell*/) const {}

 private:
  std::vector<std::pair<Cell, int>> rows_;
};

/// Finds the runs of one mask, whose entries have the bits of `Word`. A query is compared with the
/// last one of a run, so a long prompt costs little more than reading its mask.
template <class Word, class Cells>
class RunFinder {
 public:
  RunFinder(const Mask& mask, const Cells& cells, std::vector<Run>& runs)
      : mask_(mask), cells_(cells), runs_(runs) {
    for (int column = 0; column < mask.columns; ++column) {
      if (const int row = cells.row_of(mask.cell(column)); row != kHeld)
        new_columns_.emplace_back(row, column);
    }
    std::sort(new_columns_.begin(), new_columns_.end(), std::greater());
  }

  void find(int first_query) {
    for (int row = 0; row < mask_.queries; ++row) {
      if (mask_.wanted != nullptr && mask_.wanted[row] == 0) continue;
      const auto* entries = reinterpret_cast<const Word*>(mask_.data + row * mask_.row_bytes);
      const int witness = newest_column(entries);
      auto end = std::find_if(ends_.rbegin(), ends_.rend(), [&](const End& last) {
        return last.witness < 0 ? witness < 0 : sees(entries[last.witness]);
      });
      if (end == ends_.rend() || !extend(*end, entries)) {
        start(entries);
        end = ends_.rbegin();
      }
      runs_[end->run].queries.push_back(first_query + row);
      *end = {end->run, entries, witness};
      std::rotate(ends_.rbegin(), end, end + 1);
    }
  }

 private:
  static constexpr Word kHidden = sizeof(Word) == 2 ? Word{0xfc00} : static_cast<Word>(0xff800000);
  static constexpr Word kMagnitude = static_cast<Word>(~Word{}) >> 1;

  /// The last query of a run so far.
  struct End {
    std::size_t run;
    const Word* entries;
    int witness;  // The column of the batch's newest token that it sees, or -1. Its sequel sees
                  // that too.
  };

  [[nodiscard]] bool sees(Word entry) const {
    if (entry == kHidden || (entry & kMagnitude) == 0 || mask_.biased) return entry != kHidden;
    throw Unservable("the attention mask adds a bias, such as ALiBi's",
                     "use a model with rotary positions");
  }

  [[nodiscard]] int newest_column(const Word* entries) const {
    for (const auto& [row, column] : new_columns_) {
      if (sees(entries[column])) return column;
    }
    return -1;
  }

  /// Lists what a query sees more and less than another. Returns false if it sees more old tokens.
  bool compare(const Word* before, const Word* entries) {
    constexpr int kBlock = 256;  // memcmp is many times as fast as a loop.
    gained_.clear();
    lost_rows_.clear();
    lost_cells_.clear();
    for (int first = 0; first < mask_.columns; first += kBlock) {
      const int count = std::min(kBlock, mask_.columns - first);
      if (std::memcmp(before + first, entries + first, sizeof(Word) * count) == 0) continue;
      for (int column = first; column < first + count; ++column) {
        if (before[column] == entries[column] || sees(before[column]) == sees(entries[column]))
          continue;
        const Cell cell = mask_.cell(column);
        const bool gained = sees(entries[column]);
        if (const int row = cells_.row_of(cell); row != kHeld) {
          (gained ? gained_ : lost_rows_).push_back(row);
        } else if (gained) {
          return false;
        } else {
          lost_cells_.push_back(cell);
        }
      }
    }
    std::sort(gained_.begin(), gained_.end());
    return true;
  }

  bool extend(const End& end, const Word* entries) {
    Run& run = runs_[end.run];
    if (!compare(end.entries, entries)) return false;
    detail::Sight sight = run.sights.back();
    sight.oldest += std::ssize(lost_cells_);
    // The batch's own tokens leave after all the others, in the order in which they came, and for
    // good.
    const std::int64_t gone = sight.oldest - std::ssize(run.held);
    if (!lost_rows_.empty() &&
        (gone < 0 ||
         !std::is_permutation(lost_rows_.begin(), lost_rows_.end(), run.rows.begin() + gone)))
      return false;
    const auto has_left = [&](int row) {
      return gone > 0 && std::count(run.rows.begin(), run.rows.begin() + gone, row) != 0;
    };
    if (std::any_of(gained_.begin(), gained_.end(), has_left)) return false;
    sight.oldest += std::ssize(lost_rows_);
    sight.newest += std::ssize(gained_);
    if (sight.oldest > sight.newest && run.held.size() + run.rows.size() != 0) return false;

    for (const Cell cell : lost_cells_)
      run.leaving.push_back({cell, static_cast<std::int32_t>(run.queries.size())});
    run.rows.insert(run.rows.end(), gained_.begin(), gained_.end());
    run.sights.push_back(sight);
    return true;
  }

  void start(const Word* entries) {
    ends_.push_back({runs_.size(), entries, -1});
    Run& run = runs_.emplace_back();
    for (int column = 0; column < mask_.columns; ++column) {
      if (!sees(entries[column])) continue;
      const Cell cell = mask_.cell(column);
      cells_.check_seen(cell);
      const int row = cells_.row_of(cell);
      row == kHeld ? run.held.push_back(cell) : run.rows.push_back(row);
    }
    std::sort(run.rows.begin(), run.rows.end());
    run.sights.push_back({0, std::ssize(run.held) + std::ssize(run.rows) - 1});
  }

  const Mask& mask_;
  const Cells& cells_;
  std::vector<Run>& runs_;
  std::vector<std::pair<int, int>>
      new_columns_;        // Rows of the batch, the last first, and their columns.
  std::vector<End> ends_;  // That of the query before comes last.
  std::vector<int> gained_;
  std::vector<int> lost_rows_;
  std::vector<Cell> lost_cells_;
};

template <class Cells>
std::vector<Run> runs_among(std::span<const Mask> masks, const Cells& cells) {
  std::vector<Run> runs;
  int first_query = 0;
  for (const Mask& mask : masks) {
    if (mask.dtype == DType::kFloat32) {
      RunFinder<std::uint32_t, Cells>(mask, cells, runs).find(first_query);
    } else {
      RunFinder<std::uint16_t, Cells>(mask, cells, runs).find(first_query);
    }
    first_query += mask.queries;
  }
  return runs;
}

}  // namespace

std::vector<Run> find_runs(std::span<const Mask> masks, const CellTable& cells) {
  return runs_among(masks, ServedCells{cells});
}

std::vector<Run> find_runs(std::span<const Mask> masks, std::span<const std::int64_t> written) {
  return runs_among(masks, WrittenCells(written));
}

std::vector<double> biases_of(std::span<const Mask> masks) {
  std::vector<double> sums;
  for (const Mask& mask : masks) {
    for (int query = 0; query < mask.queries; ++query) {
      const std::byte* row = mask.data + query * mask.row_bytes;
      double& sum = sums.emplace_back();
      for (int column = 0; mask.biased && column < mask.columns; ++column) {
        const float entry =
            mask.dtype == DType::kFloat32
                ? reinterpret_cast<const float*>(row)[column]
                : detail::from_float16(reinterpret_cast<const std::uint16_t*>(row)[column]);
        if (std::isfinite(entry)) sum += entry;
      }
    }
  }
  return sums;
}

}  // namespace tightkv::llama
